// The one pass over all the logits, spread over the whole device. It sums up each group of 256 tokens, so
// that the choice of a token needs to read few groups again.
//
// A summary holds estimates, made with fast arithmetic. They only ever rule out work, and only when they
// do so by more than their error. The token is thus the one that the arithmetic in rules.h gives.
#pragma once

#include <cfloat>

#include "ranks.cuh"
#include "request.cuh"
#include "truewarp/cuda/approximate.cuh"
#include "truewarp/cuda/reduce.cuh"

namespace truewarp {

constexpr int kGroupSize = kWarpSize * kPackSize;
constexpr int kSurveyLanes = 8;  // The threads that share a group.

// Scores here are relative to the group's own best token, since the row's is not yet known.
struct alignas(16) Group {
  uint64_t best;  // The rank of the best logit.
  float reach;    // No token's score plus noise is higher.
  float mass;     // The sum of e^score, for top-p alone. NaN if there is no estimate.
};

constexpr float kLn2 = 0.69314718f;
constexpr float kMaxNoise = 23.0f;     // Gumbel noise from 32 bits is at most 33 ln 2,
constexpr float kMinNoise = -3.0f;     // and at least -ln(24 ln 2).
constexpr float kNoiseSlack = 0.001f;  // Far more than the rounding of any score that can win.

// Estimates scores relative to the logit `best` without a division.
class Estimator {
 public:
  Estimator() = default;
  __device__ Estimator(float best, float temperature)
      : best_(best), rate_(fminf(1 / (temperature * kLn2), FLT_MAX)) {}

  // False where a difference or a product could leave the range of a float. An estimate may then be NaN or
  // too high, but is still never too low.
  __device__ bool is_tight() const { return best_ < INFINITY && rate_ > 0x1p-60f && rate_ < 0x1p60f; }

  __device__ float log2_mass(float logit) const { return (logit - best_) * rate_; }
  __device__ float mass(float logit) const { return fast_exp2(log2_mass(logit)); }

  // Noise is at most -ln(uniform), and close to that when it is large. A token's luck is its score plus that
  // bound, on a scale that is cheap to compute. `reach` takes it back to nats.
  __device__ float luck(float logit, uint32_t bits) const {
    return fmaf(logit - best_, rate_, -fast_log2(bits));
  }
  static __device__ float reach(float luck) { return fmaf(luck, kLn2, 32 * kLn2 + kNoiseSlack); }

 private:
  float best_, rate_;
};

// One thread's share of a group. The threads of a warp call each method together.
template <typename T>
class GroupShare {
 public:
  __device__ GroupShare(const Row<T>& logits, int group)
      : first_(group * kGroupSize + threadIdx.x % kSurveyLanes * kPackSize) {
    load_packs(packs_, logits, first_, kStride, -INFINITY);
  }

  __device__ Group summarize(const Request& request) const {
    Group group{best_rank(), kMaxNoise, NAN};
    if (request.filters.best_only) return group;
    const Estimator estimator(value_of(group.best), request.filters.temperature);
    const float estimated_reach = reach(estimator, request);
    const float estimated_mass = request.is_top_p_alone() ? mass(estimator) : NAN;
    return estimator.is_tight() ? Group{group.best, estimated_reach, estimated_mass} : group;
  }

 private:
  static constexpr int kStride = kSurveyLanes * kPackSize, kPacks = kGroupSize / kStride;

  __device__ uint64_t best_rank() const {
    float best = -INFINITY;
    int offset = 0;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Floats logits = widen(packs_[p]);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if (logits[i] > best) best = logits[i], offset = p * kStride + i;
      }
    }
    return warp_reduce(rank_of(best, first_ + offset), Max{}, kSurveyLanes);
  }

  __device__ float reach(const Estimator& estimator, const Request& request) const {
    float luckiest = -INFINITY;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Floats logits = widen(packs_[p]);
      request.for_each_draw(first_ + p * kStride, [&](int i, uint32_t bits) {
        luckiest = fmaxf(luckiest, estimator.luck(logits[i], bits));
      });
    }
    // Bits that are all zero have infinite luck.
    return fminf(Estimator::reach(warp_reduce(luckiest, Max{}, kSurveyLanes)), kMaxNoise);
  }

  __device__ float mass(const Estimator& estimator) const {
    float sum = 0.0f;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const Floats logits = widen(packs_[p]);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sum += fmaxf(estimator.mass(logits[i]), 0.0f);  // This drops NaN.
    }
    return warp_reduce(sum, Sum{}, kSurveyLanes);
  }

  int first_;
  Pack<T> packs_[kPacks];
};

}  // namespace truewarp
