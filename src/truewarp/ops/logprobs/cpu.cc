// Two passes over a row: its largest logit, and then the sums relative to that. The rest is in double.
#include "truewarp/cpu/arithmetic.h"
#include "truewarp/cpu/threads.h"

namespace truewarp {
namespace {

struct Distribution {
  double best;     // The largest logit.
  double log_sum;  // Of e^score, where a score is (logit - best) / temperature.
  double entropy;
};

template <typename T>
Distribution measure(Row<const T> logits, float temperature, bool with_entropy) {
  Floats largest = splat(-INFINITY);
  for (int64_t column = 0; column < logits.width; column += kLanes) {
    largest = larger(load(logits, column, -INFINITY), largest);
  }
  const float best = largest_lane(largest);

  LongSum masses, weighted_scores;
  for (int64_t column = 0; column < logits.width; column += kLanes) {
    const Floats logit = load(logits, column, -INFINITY), score = (logit - best) / temperature;
    const Floats mass = logit == -INFINITY ? Floats{} : exp_nonpositive(score);
    masses.add(mass);
    if (with_entropy) weighted_scores.add(mass == 0 ? Floats{} : mass * score);
  }
  const double total = masses.total(), log_sum = std::log(total);
  return {best, log_sum, log_sum - weighted_scores.total() / total};
}

void token_logprobs(Tensor logits, Tensor tokens, NumberOrTensor temperature, Tensor out, MaybeTensor entropy,
                    MaybeTensor normalizers) {
  const Indices token_of(tokens);
  const PerRow<float> temperature_of(temperature);
  const Elements<float> logprobs(out), entropies(entropy);
  const Rows<float> normalizers_of(normalizers);
  switch_float(logits, [&](auto element) {
    const Rows<const decltype(element)> rows(logits);
    parallel_for(rows.count(), 4 * rows.width(), [&](int64_t row) {
      const int64_t token = token_of[row];
      const bool known = token >= 0 && token < rows.width();
      float logprob = token < 0 ? 0 : NAN;
      if (known || entropies) {
        const float divisor = temperature_of[row] > 0 ? temperature_of[row] : 1;
        const Distribution found = measure(rows[row], divisor, static_cast<bool>(entropies));
        if (known) logprob = (load(rows[row], token)[0] - found.best) / divisor - found.log_sum;
        if (entropies) entropies[row] = found.entropy;
        if (normalizers_of) {
          normalizers_of[row][0] = found.best;
          normalizers_of[row][1] = found.log_sum;
        }
      }
      logprobs[row] = logprob;
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(token_logprobs, token_logprobs);

}  // namespace truewarp
