// A warp routes a token. Its lanes hold the experts in order, a run of them each, and no run crosses from one
// group into the next. The best are taken one at a time, and lane j weighs the j-th.
#include "rules.h"
#include "truewarp/cuda/approximate.cuh"
#include "truewarp/cuda/reduce.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kWholeWarp, value);
#else
  return warp_reduce(value, [](uint32_t a, uint32_t b) { return a > b ? a : b; });
#endif
}

template <int kCount>
__device__ __forceinline__ uint32_t highest(const uint32_t (&ranks)[kCount]) {
  uint32_t best = ranks[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) best = max(best, ranks[i]);
  return warp_max(best);
}

// Returns the lowest id with the warp's highest rank, and takes it out. The lane's ids count from `first`.
template <int kCount>
__device__ __forceinline__ uint32_t take_best(uint32_t (&ranks)[kCount], uint32_t first) {
  const uint32_t best = highest(ranks);
  uint32_t own = ~0u;
#pragma unroll
  for (int i = kCount - 1; i >= 0; --i) own = ranks[i] == best ? first + i : own;
  const uint32_t id = ~warp_max(~own);
#pragma unroll
  for (int i = 0; i < kCount; ++i) ranks[i] = first + i == id ? kNoRank : ranks[i];
  return id;
}

// Whether the lane's group, which `lanes` neighbours hold, is one of the best `top_groups`.
template <int kCount>
__device__ __forceinline__ bool is_in_best_groups(const uint32_t (&ranks)[kCount], uint32_t group, int lanes,
                                                  int top_groups) {
  uint32_t best = kNoRank, second = kNoRank;
  const auto add = [&](uint32_t rank) {
    second = max(second, min(best, rank));
    best = max(best, rank);
  };
#pragma unroll
  for (uint32_t rank : ranks) add(rank);
  for (int distance = 1; distance < lanes; distance *= 2) {
    const uint32_t other_best = __shfl_xor_sync(kWholeWarp, best, distance);
    const uint32_t other_second = __shfl_xor_sync(kWholeWarp, second, distance);
    add(other_best);
    add(other_second);
  }
  uint32_t of_group[] = {rank_of(value_of(best) + value_of(second))};
  for (int round = 0; round < top_groups; ++round) take_best(of_group, group);
  return of_group[0] == kNoRank;
}

template <typename T>
struct Routing {
  Teams warps;
  Rule rule;
  // A group of `group_size` experts has 2^`lane_bits` lanes, which hold up to `run` each.
  int group_size, lane_bits, run;
  Rows<const T> logits;
  Rows<float> weights;
  Rows<int32_t> experts, chosen;
};

template <typename T, int kRun>
__global__ void __launch_bounds__(kTeamBlockThreads) route_tokens(const __grid_constant__ Routing<T> job) {
  admit_next_kernel();
  const uint32_t token = job.warps.index();
  if (!job.warps.has(token)) return;
  const Rule& rule = job.rule;
  const int lane = job.warps.member(), group = lane >> job.lane_bits;
  const int skipped = (lane - (group << job.lane_bits)) * job.run;
  const int first = group * job.group_size + skipped, held = min(job.run, job.group_size - skipped);
  const Row<const T> row = job.logits[token];
  const Row<float> weights = job.weights[token];
  const Row<int32_t> experts = job.experts[token];
  await_inputs();

  // A lane reads expert 0 in place of those that it does not hold, so that no branch parts the loads.
  float logits[kRun];
  uint32_t ranks[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) logits[i] = static_cast<float>(row[i < held ? first + i : 0]);
#pragma unroll
  for (int i = 0; i < kRun; ++i) ranks[i] = i < held ? rank_of(logits[i]) : kNoRank;

  Normalizer normalizer;
  if (rule.score == Score::kSoftmax) normalizer.peak = value_of(highest(ranks));
  if (rule.needs_total()) {
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < kRun; ++i) total += i < held ? expf(logits[i] - normalizer.peak) : 0.0f;
    normalizer.total = warp_reduce(total, Sum{});
  }
  if (!rule.chooses_by_logit()) {
    float biases[kRun] = {};
    if (rule.bias) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) biases[i] = rule.bias.first()[i < held ? first + i : 0];
    }
    const auto rank_by = [&](auto score_of) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint32_t rank = rank_of(score_of(logits[i]) + biases[i]);
        ranks[i] = i < held ? rank : kNoRank;
      }
    };
    if (rule.score == Score::kSigmoid) {
      // An exact division has a branch, which would make the scores wait for each other. These only choose.
      rank_by([](float logit) { return fast_reciprocal(1.0f + expf(-logit)); });
    } else {
      rank_by([&](float logit) { return rule.score_of(logit, normalizer); });
    }
  }
  if (rule.groups > 1 && !is_in_best_groups(ranks, group, 1 << job.lane_bits, rule.top_groups)) {
#pragma unroll
    for (uint32_t& rank : ranks) rank = kNoRank;
  }

  int id = 0;
  for (int choice = 0; choice < rule.top_k; ++choice) {
    const int best = take_best(ranks, first);
    id = lane == choice ? best : id;
  }
  const bool has_choice = lane < rule.top_k;
  const float logit = static_cast<float>(row[id]), score = rule.score_of(logit, normalizer);
  const float sum = rule.renormalize ? warp_reduce(has_choice ? score : 0.0f, Sum{}) : 0.0f;
  if (!has_choice) return;
  weights[lane] = rule.weight_of(score, sum);
  experts[lane] = rule.replicas ? rule.replica_of(id, logit) : id;
  if (job.chosen) job.chosen[token][lane] = id;
}

void route(Tensor logits, int top_k, tvm::ffi::String score, bool renormalize, double scale, MaybeTensor bias,
           int groups, int top_groups, MaybeTensor replicas, Tensor weights, Tensor experts,
           MaybeTensor chosen) {
  const int group_size = logits.size(-1) / groups, lanes = kWarpSize / groups;
  const int run = ceil_div(group_size, lanes);
  switch_float(logits, [&](auto element) {
    using T = decltype(element);
    const Rows<const T> rows(logits);
    const Routing<T> job{Teams(rows.count(), kWarpSize),
                         rule_of(top_k, score, renormalize, scale, bias, groups, top_groups, replicas),
                         group_size,
                         __builtin_ctz(lanes),
                         run,
                         rows,
                         Rows<float>(weights),
                         Rows<int32_t>(experts),
                         Rows<int32_t>(chosen)};
    const auto kernel = run <= 4    ? route_tokens<T, 4>
                        : run <= 8  ? route_tokens<T, 8>
                        : run <= 16 ? route_tokens<T, 16>
                                    : route_tokens<T, 32>;
    launch(kernel, logits, job.warps.blocks(kTeamBlockThreads), kTeamBlockThreads, job);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(route, route);

}  // namespace truewarp
