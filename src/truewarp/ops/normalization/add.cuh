// The sum with a residual, for every kernel that normalises one.
#pragma once

#include "normalize.cuh"

namespace truewarp {

template <typename T>
__device__ __forceinline__ HeldPacks<T> add(HeldPacks<T> left, const HeldPacks<T>& right) {
#pragma unroll
  for (int pack = 0; pack < kHeldPacks; ++pack) {
    Floats sum = widen(left[pack]);
    const Floats other = widen(right[pack]);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sum[i] += other[i];
    left[pack] = round_to<T>(sum);
  }
  return left;
}

}  // namespace truewarp
