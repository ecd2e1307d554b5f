// How the warps of a specialised kernel wait for each other and for the copy engine.
#pragma once

#include <cstdint>

namespace truewarp::hopper {

constexpr int kWarpgroupSize = 128;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Returns `value`, which is the same throughout the warp, in a form that shows the compiler so.
template <typename T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(0xFFFFFFFFu, value, 0);
}

// True in one lane of a converged warp. Unlike `lane == 0`, it lets a copy use uniform registers.
__device__ __forceinline__ bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// A barrier in shared memory. A phase ends once all its arrivals and all its expected bytes are in.
class Barrier {
 public:
  __device__ uint32_t address() const { return shared_address(this); }

  __device__ void initialize(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's twin in another block of the cluster.
  __device__ void arrive_in(uint32_t block) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(block)
        : "memory");
  }

  // Holds the phase open until this thread's `copy_vector` calls so far have landed. It is no arrival.
  __device__ void expect_vectors() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits for the end of a phase of this parity. The first has parity 0, and 1 counts as already over.
  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred over;"
        "  again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;"
        "  @!over bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// A place in a ring of buffers. A consumer waits on `full[stage]` with `parity`, and a producer on
// `empty[stage]` with `parity ^ 1`, so that its first lap does not wait.
template <int kStages>
struct Cursor {
  uint32_t stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Follows `Barrier::initialize`, ahead of the block's or the cluster's first synchronisation.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders ordinary accesses to shared memory before those of the tensor cores and the copy engine.
__device__ __forceinline__ void publish_shared_memory() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A hardware barrier among some of a block's warps. `id` is 1 to 15, since __syncthreads uses 0.
__device__ __forceinline__ void sync_threads(uint32_t id, uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Counts towards such a barrier without waiting for it.
__device__ __forceinline__ void signal_threads(uint32_t id, uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// After `publish_barriers`, waits until the whole cluster's barriers are ready. It orders nothing else,
// which spares it a fence on global memory.
__device__ __forceinline__ void await_cluster_barriers() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Move registers from one warpgroup to another. Every thread of the warpgroup must make the same call.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace truewarp::hopper
