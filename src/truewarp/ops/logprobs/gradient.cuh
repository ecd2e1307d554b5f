// One logit's gradient. The row-wise kernel and Hopper's fused one both call this, and so give the same bits.
#pragma once

#include "terms.h"
#include "truewarp/cuda/approximate.cuh"

namespace truewarp {

__device__ __forceinline__ float logit_gradient(const RowTerms& terms, float logit, bool is_tokens) {
  constexpr float kBitsPerNat = 1.44269504f;
  // fmaxf drops a NaN, but a row that has one also has it in `level`.
  const float score = fmaxf(fmaf(logit - terms.best, terms.scale, -terms.log_sum), kLeastLogprob);
  const float factor = fmaf(score, terms.slope, terms.level);
  return fmaf(-fast_exp2(score * kBitsPerNat), factor, is_tokens ? terms.bonus : 0.0f);
}

}  // namespace truewarp
