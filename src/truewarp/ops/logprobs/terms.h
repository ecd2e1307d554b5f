// What the gradient of a logit needs to know about its row. With s = log p, and g and h the upstream
// gradients of the token's log-prob and of the entropy H, both divided by the temperature, that gradient is
//
//   g [it is the token's] - p (g + h H + h s).
#pragma once

#include "truewarp/tensors.h"

namespace truewarp {

// backward.py makes these, as rows of eight floats.
struct alignas(kVectorBytes) RowTerms {
  // s = (logit - best) * scale - log_sum.
  float best, log_sum, scale;
  // g + h H, h and g.
  float level, slope, bonus;
  // A float holds any token exactly.
  float token;
};
static_assert(sizeof(RowTerms) == 8 * sizeof(float));

// p is zero well before s falls to this. Stopping s here keeps a masked logit from giving 0 * inf.
constexpr float kLeastLogprob = -128;

inline const RowTerms* terms_in(Tensor terms) { return static_cast<const RowTerms*>(terms.data_ptr()); }

}  // namespace truewarp
