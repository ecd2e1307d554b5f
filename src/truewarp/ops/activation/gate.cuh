// A gated activation of one pack, for every row-wise kernel that applies one.
#pragma once

#include "activate.cuh"
#include "truewarp/cuda/packs.cuh"

namespace truewarp {

template <Kind kKind, typename T>
__device__ __forceinline__ Pack<T> gate_pack(const Pack<T>& gate, const Pack<T>& up, float limit) {
  Floats values = widen(gate), factors = widen(up);
  if (limit < INFINITY) {
    // Comparisons, because fminf and fmaxf would hide a NaN.
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      values[i] = values[i] > limit ? limit : values[i];
      factors[i] = fabsf(factors[i]) > limit ? copysignf(limit, factors[i]) : factors[i];
    }
  }
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    values[i] =
        activate<kKind, T>(values[i]) * (kKind == Kind::kClampedSwiglu ? factors[i] + 1.0f : factors[i]);
  }
  return round_to<T>(values);
}

}  // namespace truewarp
