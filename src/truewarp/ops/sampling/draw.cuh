// The draw among the tokens that pass every filter, and their probabilities.
#pragma once

#include "candidates.cuh"

namespace truewarp {

struct Kept {
  const Candidates& candidates;
  uint64_t cut;

  // -inf for a token that does not pass.
  __device__ float score(float logit, int id) const {
    if (candidates.key(logit, id) < cut) return -INFINITY;
    const float score = candidates.score(logit), min_p = candidates.request().filters.min_p;
    return score > -INFINITY && (min_p == 0 || expf(score) >= min_p) ? score : -INFINITY;
  }

  // The rank of a token's score plus its noise, or 0 if it does not pass.
  __device__ uint64_t drawn(float logit, int id) const {
    const float kept_score = score(logit, id);
    return kept_score > -INFINITY ? rank_of(kept_score + candidates.request().noise(id), id) : 0;
  }
};

// Returns the id with the largest score plus noise. The best token must be kept.
//
// Only tokens that may clear a bar get their exact noise, and if one does clear it, none of the others can
// win. At first just a few groups reach the bar. That is enough unless the filters have dropped their
// luckiest tokens. The bar then falls until it is cleared, at the latest by the best token.
__device__ __forceinline__ int draw(const Kept& kept) {
  constexpr float kStepsPerNat = 32.0f;
  constexpr int kStepBits = 10;
  static_assert((kMaxNoise - kMinNoise) * kStepsPerNat < 1 << kStepBits);
  const Candidates& candidates = kept.candidates;
  const Estimator& estimator = candidates.estimator();
  const float least_log2_mass = fast_log2(candidates.request().filters.min_p) - kNoiseSlack;
  const auto reach = [&](const Group& group) {
    const float log2_mass = fminf(estimator.log2_mass(value_of(group.best)), 0.0f);
    const bool may_stay = candidates.key(group.best) >= kept.cut && log2_mass >= least_log2_mass;
    return may_stay ? fmaf(log2_mass, kLn2, group.reach) : -INFINITY;
  };
  float own_reach = kMinNoise;
  candidates.for_each_group([&](const Group& group) { own_reach = fmaxf(own_reach, reach(group)); });
  const uint32_t own_steps = (own_reach - kMinNoise) * kStepsPerNat;

  uint64_t winner = rank_of(kMinNoise, 0);
  for (int groups = 8;; groups *= 4) {
    const uint32_t steps = floor_of_largest<kStepBits>(own_steps, groups, 2 * groups);
    const float bar = fmaxf(kMinNoise + steps / kStepsPerNat, value_of(winner));
    const auto group_may_clear = [&](const Group& group) { return reach(group) >= bar; };
    const auto tokens_may_clear = [&](int first, const Floats& logits) {
      uint32_t passed = 0;
      candidates.request().for_each_draw(first, [&](int i, uint32_t bits) {
        passed |= !(estimator.reach(estimator.luck(logits[i], bits)) < bar) << i;
      });
      return passed;
    };
    candidates.for_each_token<1>(group_may_clear, tokens_may_clear,
                                 [&](int id, float logit) { winner = Max{}(winner, kept.drawn(logit, id)); });
    winner = block_reduce(winner, Max{});
    if (value_of(winner) >= bar) return id_of(winner);
  }
}

__device__ inline void write_probs(const Kept& kept, const Row<float>& probs) {
  const auto for_each_pack_of_masses = [&](auto visit) {
    const auto every_group = [](const Group&) { return true; };
    kept.candidates.for_each_pack<1>(kept.candidates.all_groups(), every_group,
                                     [&](int first, Floats values) {
#pragma unroll
                                       for (int i = 0; i < kPackSize; ++i)
                                         values[i] = expf(kept.score(values[i], first + i));
                                       visit(first, values);
                                     });
  };
  uint64_t sum = 0;
  for_each_pack_of_masses([&](int, const Floats& masses) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sum += static_cast<uint64_t>(masses[i] * kUnitMass);
  });
  const float total = Max{}(block_reduce(sum, Sum{}), uint64_t{1}) / kUnitMass;
  for_each_pack_of_masses([&](int first, Floats masses) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) masses[i] /= total;
    store(probs, first, round_to<float>(masses));
  });
}

}  // namespace truewarp
