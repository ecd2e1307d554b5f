// The first pass of a norm whose second pass does more than scale.
#pragma once

#include "../normalization/normalize.cuh"

namespace truewarp {

// One thread's part of a row's sum of squares, in `Norm::normalize`'s order. `held` is its first share.
template <typename T, bool kWhole>
__device__ __forceinline__ float own_squares(Share<kHeldPacks, kWhole> share, const HeldPacks<T>& held,
                                             const Row<T>& x) {
  float squares = 0.0f;
  const auto add = [&](Share<kHeldPacks, kWhole> part, const HeldPacks<T>& packs) {
#pragma unroll
    for (int i = 0; i < kHeldPacks; ++i) squares += part.is_inside(x, i) ? sum_of_squares(packs[i]) : 0.0f;
  };
  add(share, held);
#pragma unroll 1
  for (auto rest = share.next(); !kWhole && rest.column < x.width; rest = rest.next())
    add(rest, rest.load(x));
  return squares;
}

}  // namespace truewarp
