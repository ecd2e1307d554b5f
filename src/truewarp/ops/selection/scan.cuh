// Prefix sums of integers. Every thread of the warp or block must take part.
#pragma once

#include "truewarp/cuda/reduce.cuh"

namespace truewarp::selection {

template <typename T>
struct Prefix {
  T before, total;
};

template <typename T>
__device__ __forceinline__ Prefix<T> warp_prefix(T value) {
  // A butterfly: `total` covers a group of lanes that doubles, and `before` the earlier lanes of that group.
  Prefix<T> prefix{0, value};
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T other = __shfl_xor_sync(kWholeWarp, prefix.total, distance);
    if (threadIdx.x & distance) prefix.before += other;
    prefix.total += other;
  }
  return prefix;
}

// A barrier must come between two calls.
template <typename T>
__device__ __forceinline__ Prefix<T> block_prefix(T value) {
  __shared__ T of_warp[kMaxThreads / kWarpSize];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const Prefix<T> own = warp_prefix(value);
  if (lane == 0) of_warp[warp] = own.total;
  __syncthreads();
  const T total = lane < blockDim.x / kWarpSize ? of_warp[lane] : 0;
  return {own.before + warp_reduce(lane < warp ? total : 0, Sum{}), warp_reduce(total, Sum{})};
}

}  // namespace truewarp::selection
