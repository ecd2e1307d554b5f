// How far a block's elements reach from zero. A maximum has no order, so any threads may share the work.
#pragma once

#include "runs.cuh"

namespace truewarp::quantization {

// The bits of a float that is not negative. As integers they keep their order, and NaN comes last.
using Size = uint32_t;

// The greatest size, or if `kTwoSided` the greatest above zero and the greatest below.
template <bool kTwoSided>
struct Extent {
  static constexpr int kSides = kTwoSided ? 2 : 1;
  Size sides[kSides] = {};

  __device__ float operator[](int side) const { return __uint_as_float(sides[side]); }

  template <bool kWanted>
  __device__ Extent<kWanted> as() const {
    if constexpr (kWanted)
      return {{sides[0], sides[kSides - 1]}};
    else
      return {{max(sides[0], sides[kSides - 1])}};
  }

  __device__ void include(const Extent& other) {
#pragma unroll
    for (int side = 0; side < kSides; ++side) sides[side] = max(sides[side], other.sides[side]);
  }

  __device__ void include_lane_at(int distance) {
#pragma unroll
    for (Size& size : sides) size = max(size, __shfl_xor_sync(kWholeWarp, size, distance));
  }

  __device__ void include_warp() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#pragma unroll
    for (Size& size : sides) size = __reduce_max_sync(kWholeWarp, size);
#else
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) include_lane_at(distance);
#endif
  }

  // A team is a power of two of lanes, or the whole block. Every thread must take part, and only once.
  __device__ void include_team(int team) {
    if (team < kWarpSize) {
      for (int distance = 1; distance < team; distance *= 2) include_lane_at(distance);
      return;
    }
    include_warp();
    if (team == kWarpSize) return;
    __shared__ Size of_warp[kSides][kMaxThreads / kWarpSize];
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (lane == 0) of_warp[side][threadIdx.x / kWarpSize] = sides[side];
    }
    __syncthreads();
#pragma unroll
    for (int side = 0; side < kSides; ++side) sides[side] = of_warp[side][lane < team / kWarpSize ? lane : 0];
    include_warp();
  }
};

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
// Each half has the larger magnitude or NaN, with a sign that means nothing.
template <typename Pair>
__device__ __forceinline__ Pair larger_sizes(Pair a, Pair b) {
  uint32_t left, right;
  memcpy(&left, &a, sizeof(a));
  memcpy(&right, &b, sizeof(b));
  if constexpr (std::is_same_v<Pair, __half2>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
  }
  memcpy(&a, &left, sizeof(a));
  return a;
}
#endif

enum class Side { kEither, kAbove, kBelow };

// How far `run` reaches on one side of zero, or on either.
template <Side kSide, typename T>
__device__ __forceinline__ Size reach(const Run<T>& run) {
  constexpr Size kWithoutSign = 0x7FFFFFFFu;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
  if constexpr (sizeof(T) == 2) {
    using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
    Pair pairs[kRunSize / 2];
    memcpy(pairs, &run, sizeof(run));
    Pair most = kSide == Side::kEither ? pairs[0] : Pair(T(0.0f), T(0.0f));
#pragma unroll
    for (int i = kSide == Side::kEither; i < kRunSize / 2; ++i) {
      if constexpr (kSide == Side::kEither) {
        most = larger_sizes(most, pairs[i]);
      } else {
        most = __hmax2_nan(most, kSide == Side::kAbove ? pairs[i] : -pairs[i]);
      }
    }
    return __float_as_uint(__high2float(larger_sizes(most, __lowhigh2highlow(most)))) & kWithoutSign;
  }
#endif
  Size most = 0;
#pragma unroll
  for (int i = 0; i < kRunSize; ++i) {
    const float value = widen(run[i / kPackSize])[i % kPackSize];
    const bool is_elsewhere = kSide == Side::kAbove ? value < 0.0f : kSide == Side::kBelow && value > 0.0f;
    most = max(most, is_elsewhere ? 0 : __float_as_uint(value) & kWithoutSign);
  }
  return most;
}

// A run that is not `inside` its block reaches nowhere.
template <bool kTwoSided, typename T>
__device__ __forceinline__ Extent<kTwoSided> extent_of(const Run<T>& run, bool inside) {
  if constexpr (kTwoSided) {
    const Size above = reach<Side::kAbove>(run), below = reach<Side::kBelow>(run);
    return {{inside ? above : 0, inside ? below : 0}};
  } else {
    const Size either = reach<Side::kEither>(run);
    return {{inside ? either : 0}};
  }
}

}  // namespace truewarp::quantization
