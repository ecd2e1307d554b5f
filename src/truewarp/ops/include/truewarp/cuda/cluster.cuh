// From Hopper on, the blocks of a cluster run at the same time and can reach each other's shared memory.
// Elsewhere every block is a cluster of its own, so one kernel serves both.
#pragma once

#include "truewarp/cuda/launch.cuh"

namespace truewarp {

constexpr int kMaxClusterSize = 8;

// The most blocks that a cluster of `kernel` may have where `tensor` lives.
template <typename Arguments>
int largest_cluster([[maybe_unused]] void (*kernel)(Arguments), [[maybe_unused]] Tensor tensor) {
#ifdef __HIPCC__
  return 1;
#else
  const int device = tensor.device().device_id;
  const DeviceGuard guard(device);
  return prepare(reinterpret_cast<const void*>(kernel), device) ? kMaxClusterSize : 1;
#endif
}

// This block's cluster, which lies along the grid's x.
struct Cluster {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  static __device__ int index() { return __clusterIdx().x; }
  static __device__ int size() { return __clusterSizeInBlocks(); }
  static __device__ int rank() { return __clusterRelativeBlockRank(); }

  // A barrier for all its threads.
  static __device__ void sync() {
    if (size() == 1) return __syncthreads();
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }

  // Where block `rank` keeps its copy of a shared variable. That block must have started and not ended.
  template <typename T>
  static __device__ T* in_block(int rank, T* shared) {
    return size() == 1 ? shared : static_cast<T*>(__cluster_map_shared_rank(shared, rank));
  }
#else
  static __device__ int index() { return blockIdx.x; }
  static __device__ int size() { return 1; }
  static __device__ int rank() { return 0; }
  static __device__ void sync() { __syncthreads(); }

  template <typename T>
  static __device__ T* in_block(int, T* shared) {
    return shared;
  }
#endif
};

}  // namespace truewarp
