#include "terms.h"
#include "truewarp/cpu/arithmetic.h"
#include "truewarp/cpu/threads.h"

namespace truewarp {
namespace {

template <typename T>
void differentiate(Row<const T> logits, const RowTerms terms, int64_t token, Row<T> out) {
  for (int64_t column = 0; column < logits.width; column += kLanes) {
    Floats score = multiply_add(load(logits, column) - terms.best, splat(terms.scale), splat(-terms.log_sum));
    score = score > kLeastLogprob ? score : splat(kLeastLogprob);
    const Floats factor = multiply_add(score, splat(terms.slope), splat(terms.level));
    const Floats bonus = lane_numbers() == static_cast<int>(token - column) ? splat(terms.bonus) : Floats{};
    store(out, column, multiply_add(-exp_nonpositive(score), factor, bonus));
  }
}

// The logits' first column is that of token `first`.
void logit_gradients(Tensor logits, Tensor terms, int64_t first, Tensor out) {
  switch_float(logits, [&](auto element) {
    using T = decltype(element);
    const Rows<const T> inputs(logits);
    const Rows<T> outputs(out);
    parallel_for(inputs.count(), 4 * inputs.width(), [&](int64_t row) {
      const RowTerms& own = terms_in(terms)[row];
      differentiate(inputs[row], own, static_cast<int64_t>(own.token) - first, outputs[row]);
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(logit_gradients, logit_gradients);

}  // namespace truewarp
