// From Hopper on, a kernel may start while the one before it in the stream still runs, which hides most
// of a launch (programmatic dependent launch). `launch` allows that for every kernel, so every kernel must
// call `await_inputs` before it first reads or writes global memory. Only a prefetch into the L2 cache may
// come earlier, since that cache is never stale.
#pragma once

namespace truewarp {

// Lets the next kernel take whatever room this one leaves, and run up to its own `await_inputs`.
__device__ __forceinline__ void admit_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts to bring the 32 bytes around `address` into the L2 cache.
__device__ __forceinline__ void prefetch_sector([[maybe_unused]] const void* address) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// Returns once all earlier kernels have ended and their stores are visible.
__device__ __forceinline__ void await_inputs() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace truewarp
