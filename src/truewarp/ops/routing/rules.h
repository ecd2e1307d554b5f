// The parts of routing that are the same on every device: scores, their order, and the choice of a replica.
#pragma once

#include <tvm/ffi/string.h>

#include <cmath>
#include <cstring>

#include "truewarp/tensors.h"

namespace truewarp {

TW_INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

// An integer that orders floats as torch.sort does: NaN is highest, and the two zeros tie. No float has 0.
constexpr uint32_t kNoRank = 0, kSignBit = 0x80000000u;

TW_INLINE uint32_t rank_of(float value) {
  const uint32_t bits = bits_of(value + 0.0f);
  return value != value ? ~0u : bits & kSignBit ? ~bits : bits | kSignBit;
}

TW_INLINE float value_of(uint32_t rank) {
  const uint32_t bits = rank & kSignBit ? rank ^ kSignBit : ~rank;
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus };

inline Score score_named(const tvm::ffi::String& name) {
  if (name == "softmax") return Score::kSoftmax;
  if (name == "sigmoid") return Score::kSigmoid;
  if (name != "sqrt_softplus") TVM_FFI_THROW(ValueError) << "unknown score " << name;
  return Score::kSqrtSoftplus;
}

// A softmax's scores are e^(logit - peak) / total.
struct Normalizer {
  float peak = 0.0f, total = 1.0f;
};

// Added to the sum of a token's chosen scores, which may all have underflowed.
constexpr float kLeastSum = 1e-20f;

struct Rule {
  int top_k;
  Score score;
  bool renormalize;
  float scale;
  RowArray<const float, 1> bias;
  int groups, top_groups;
  RowArray<const int32_t, 1> replicas;

  // Every score rises with its logit, so without a bias or groups the logits themselves decide.
  TW_INLINE bool chooses_by_logit() const { return !bias && groups == 1; }

  // Where the best logit is among those chosen, renormalising cancels a softmax's total.
  TW_INLINE bool needs_total() const {
    return score == Score::kSoftmax && !(renormalize && chooses_by_logit());
  }

  TW_INLINE float score_of(float logit, Normalizer normalizer) const {
    if (score == Score::kSoftmax) return expf(logit - normalizer.peak) / normalizer.total;
    if (score == Score::kSigmoid) return 1.0f / (1.0f + expf(-logit));
    return sqrtf(logit > 20.0f ? logit : log1pf(expf(logit)));
  }

  TW_INLINE float weight_of(float own, float sum) const {
    return (renormalize ? own / (sum + kLeastSum) : own) * scale;
  }

  // Taking turns would share the load better, but would make a token's replica depend on its batch.
  TW_INLINE int32_t replica_of(int expert, float logit) const {
    const Row<const int32_t> copies = replicas.row(expert);
    uint32_t available = 0;
    while (available < copies.width && copies[available] >= 0) ++available;
    const uint32_t hashed = logit == logit ? bits_of(logit) * 0x9E3779B1u : 0;
    return available > 0 ? copies[uint64_t{hashed} * available >> 32] : -1;
  }
};

inline Rule rule_of(int top_k, const tvm::ffi::String& score, bool renormalize, double scale,
                    const MaybeTensor& bias, int groups, int top_groups, const MaybeTensor& replicas) {
  return {top_k,
          score_named(score),
          renormalize,
          static_cast<float>(scale),
          RowArray<const float, 1>(bias),
          groups,
          top_groups,
          RowArray<const int32_t, 1>(replicas)};
}

}  // namespace truewarp
