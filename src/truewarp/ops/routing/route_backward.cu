// A warp takes a token, and lane j its j-th choice. The logits that were not chosen have a gradient only
// through a softmax's total, which renormalising cancels.
#include "rules.h"
#include "truewarp/cuda/reduce.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

template <typename T>
struct Differentiation {
  Teams warps;
  Rule rule;
  Rows<const T> logits;
  Rows<const int32_t> chosen;
  Rows<const float> upstream;
  Rows<T> out;
};

template <typename T>
__device__ Normalizer normalizer_of(const Row<const T>& logits, int lane) {
  float peak = -INFINITY, total = 0.0f;
  for (int id = lane; id < logits.width; id += kWarpSize) peak = fmaxf(peak, static_cast<float>(logits[id]));
  peak = warp_reduce(peak, Max{});
  for (int id = lane; id < logits.width; id += kWarpSize)
    total += expf(static_cast<float>(logits[id]) - peak);
  return {peak, warp_reduce(total, Sum{})};
}

// The derivative of a score by its own logit, with a softmax's total held still.
__device__ float slope_of(Score kind, float logit, float score) {
  if (kind == Score::kSoftmax) return score;
  if (kind == Score::kSigmoid) return score / (1.0f + expf(logit));
  return score == 0.0f ? 0.0f : 0.5f / (score * (1.0f + expf(-logit)));
}

template <typename T>
__global__ void __launch_bounds__(kTeamBlockThreads)
    differentiate_routes(const __grid_constant__ Differentiation<T> job) {
  admit_next_kernel();
  const Rule& rule = job.rule;
  // A spare warp repeats the first token and stores nothing, so that it reaches the barrier.
  const bool has_token = job.warps.has(job.warps.index());
  const uint32_t token = has_token ? job.warps.index() : 0;
  const int lane = job.warps.member();
  const bool has_choice = lane < rule.top_k, is_softmax = rule.score == Score::kSoftmax;
  const Row<const T> logits = job.logits[token];
  const Row<T> out = job.out[token];
  await_inputs();

  const int id = has_choice ? clamp(job.chosen[token][lane], 0, logits.width - 1) : 0;
  const Normalizer normalizer = is_softmax ? normalizer_of(logits, lane) : Normalizer{};
  const float logit = static_cast<float>(logits[id]);
  const float score = has_choice ? rule.score_of(logit, normalizer) : 0.0f;
  float d_score = has_choice ? job.upstream[token][lane] * rule.scale : 0.0f;
  const float weighted = warp_reduce(d_score * score, Sum{});
  if (rule.renormalize) {
    const float sum = warp_reduce(score, Sum{}) + kLeastSum;
    d_score = (d_score - weighted / sum) / sum;
  }
  const bool reaches_all = is_softmax && !rule.renormalize;
  for (int other = lane; has_token && other < out.width; other += kWarpSize) {
    const float own =
        reaches_all ? -weighted * rule.score_of(static_cast<float>(logits[other]), normalizer) : 0.0f;
    out[other] = static_cast<T>(own);
  }
  __syncthreads();
  if (reaches_all) d_score -= weighted;
  if (has_token && has_choice) out[id] = static_cast<T>(d_score * slope_of(rule.score, logit, score));
}

void route_backward(Tensor logits, Tensor chosen, tvm::ffi::String score, bool renormalize, double scale,
                    Tensor upstream, Tensor out) {
  switch_float(logits, [&](auto element) {
    using T = decltype(element);
    const Rows<const T> rows(logits);
    const Differentiation<T> job{Teams(rows.count(), kWarpSize),
                                 rule_of(chosen.size(-1), score, renormalize, scale, {}, 1, 1, {}),
                                 rows,
                                 Rows<const int32_t>(chosen),
                                 Rows<const float>(upstream),
                                 Rows<T>(out)};
    launch(differentiate_routes<T>, logits, job.warps.blocks(kTeamBlockThreads), kTeamBlockThreads, job);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(route_backward, route_backward);

}  // namespace truewarp
