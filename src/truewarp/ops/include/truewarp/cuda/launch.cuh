// Launches on a tensor's device and its framework's current stream.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <map>
#include <utility>

#include "truewarp/cuda/hip.cuh"
#include "truewarp/cuda/overlap.cuh"
#include "truewarp/cuda/packs.cuh"

namespace truewarp {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) TVM_FFI_THROW(RuntimeError) << "CUDA error: " << cudaGetErrorString(status);
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) static_cast<void>(cudaSetDevice(previous_));
  }

 private:
  int device_, previous_;
};

// The smallest power of two that is at least `count`, but no more than `limit`.
inline int power_of_two_for(int64_t count, int limit) {
  int power = 1;
  while (power < count && power < limit) power *= 2;
  return power;
}

inline int multiprocessors(Tensor tensor) {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, tensor.device().device_id));
  return count;
}

#ifndef __HIPCC__
// Readies `kernel` on the current device, and says whether its code there is for Hopper or later. That
// depends on the build as well as the device, because the driver also runs code for older targets.
inline bool prepare(const void* kernel, int device) {
  thread_local std::map<std::pair<const void*, int>, bool> prepared;
  if (const auto found = prepared.find({kernel, device}); found != prepared.end()) return found->second;
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));
  int shared_limit;
  check(cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_limit - static_cast<int>(attributes.sharedSizeBytes)));
  return prepared[{kernel, device}] = attributes.ptxVersion >= 90;
}
#endif

// Runs `kernel(arguments)` where `tensor` lives. An empty grid launches nothing. The kernel must keep the
// rule in overlap.cuh. A `cluster` of several blocks along x needs Hopper or later.
template <typename Arguments>
void launch(void (*kernel)(Arguments), Tensor tensor, dim3 blocks, dim3 threads, const Arguments& arguments,
            size_t shared_bytes = 0, [[maybe_unused]] unsigned cluster = 1) {
  if (blocks.x == 0 || blocks.y == 0) return;
  const DLDevice device = tensor.device();
  const DeviceGuard guard(device.device_id);
  const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(device.device_type, device.device_id));
  const auto* function = reinterpret_cast<const void*>(kernel);
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
#ifdef __HIPCC__
  check(cudaLaunchKernel(function, blocks, threads, pointers, shared_bytes, stream));
#else
  cudaLaunchAttribute attributes[2];
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const unsigned used = !prepare(function, device.device_id) ? 0 : cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t configuration{blocks, threads, shared_bytes, stream, attributes, used};
  check(cudaLaunchKernelExC(&configuration, function, pointers));
#endif
}

}  // namespace truewarp
