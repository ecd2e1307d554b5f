// Top-p without finding its cut. The winner of the draw over any set of best tokens that holds the nucleus
// is also the nucleus's winner, provided that it lies inside. So draw first, and then weigh the tokens ahead
// of the winner. If they fill the nucleus, draw again among them. That takes 1 - ln(p) draws on average.
//
// The blocks of a cluster share the weighing. They all do the rest, and so stay in step.
#pragma once

#include "draw.cuh"
#include "truewarp/cuda/cluster.cuh"

namespace truewarp {

// Bounds on a mass.
struct Interval {
  float low, high;
};

// Sums over all threads of a cluster, each of which gets the same bits. Every block must have started.
class ClusterSum {
 public:
  __device__ Interval operator()(Interval part) {
    constexpr int kWarps = kSamplerThreads / kWarpSize;
    // Calls take turns between two tables, so that a block may start the next while others still read.
    __shared__ Interval tables[2][kMaxClusterSize * kWarps];
    Interval* const table = tables[turn_ ^= 1];
    const int lane = threadIdx.x % kWarpSize, warp = Cluster::rank() * kWarps + threadIdx.x / kWarpSize;
    part = warp_sum(part);
    if (lane < Cluster::size()) Cluster::in_block(lane, table)[warp] = part;
    Cluster::sync();
    Interval sum{};
#pragma unroll 1
    for (int index = lane; index < Cluster::size() * kWarps; index += kWarpSize) {
      sum = {sum.low + table[index].low, sum.high + table[index].high};
    }
    return warp_sum(sum);
  }

 private:
  static __device__ Interval warp_sum(Interval part) {
    return {warp_reduce(part.low, Sum{}), warp_reduce(part.high, Sum{})};
  }

  int turn_ = 0;
};

class Nucleus {
 public:
  __device__ explicit Nucleus(const Candidates& candidates)
      : candidates_(candidates), estimator_(candidates.estimator()) {
    float total = 0.0f;
    candidates.for_each_group(
        [&](const Group& group) { total += estimator_.mass(value_of(group.best)) * group.mass; });
    total = block_reduce(total, Sum{});
    const float top_p = candidates.request().filters.top_p;
    // Estimated and exact shares differ by less than this. Rounding the scores costs up to 12 ln(vocabulary)
    // of these units, the exponentials and the short sums about 200, and a thread's running sum one for each
    // pack.
    const float margin = (384 + candidates.all_groups().end * kWarpSize / kSamplerThreads) * 0x1p-24f;
    edge_ = {(top_p - margin) * total, (top_p + margin) * total};
  }

  // Returns the token drawn, or kUndecided if that takes the exact cut.
  __device__ int draw_inside() {
    if (isnan(edge_.low)) return kUndecided;
    Kept kept{candidates_, kLowestKey};
    for (int attempt = 0; attempt < kMaxDraws; ++attempt) {
      const int token = draw(kept);
      const uint64_t rank = candidates_.rank(token);
      if (rank == candidates_.best()) return token;
      const Interval ahead = weigh_ahead_of(rank);
      if (!is_decisive(ahead)) break;
      if (ahead.high < edge_.low) return token;
      kept.cut = candidates_.key(rank) + 1;
    }
    return kUndecided;
  }

 private:
  static constexpr int kMaxDraws = 16;
  static constexpr int kFirstStageGroups = 128;  // What a block reads before it asks whether it knows enough.

  __device__ bool is_decisive(Interval ahead) const {
    return ahead.high < edge_.low || ahead.low > edge_.high;
  }

  // Bounds the mass of the tokens that outrank `rank`, reading no more groups than it takes to be decisive.
  // An unread group holds at least its best token and at most its whole mass. Reading starts at the row's
  // end, which the survey read last and the cache may still hold.
  __device__ Interval weigh_ahead_of(uint64_t rank) {
    const auto is_ahead = [&](const Group& group) { return group.best > rank; };
    const int blocks = Cluster::size(), block = Cluster::rank();
    const float logit = value_of(rank), just_below = nextafterf(logit, -INFINITY);
    float weighed = 0.0f;
    const auto weigh_pack = [&](int first, const Floats& logits) {
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float to_beat = i < id_of(rank) - first ? just_below : logit;  // A lower id wins a tie.
        if (logits[i] > to_beat) sum += estimator_.mass(logits[i]);
      }
      weighed += sum;
    };

    for (int unread = candidates_.all_groups().end, budget = kFirstStageGroups;; budget *= 2) {
      const int share = (unread + blocks - 1) / blocks;
      Interval ahead{weighed, weighed};
      candidates_.for_each_group({block * share, min((block + 1) * share, unread)}, [&](const Group& group) {
        const float best_mass = is_ahead(group) ? estimator_.mass(value_of(group.best)) : 0.0f;
        ahead = {ahead.low + best_mass, ahead.high + best_mass * group.mass};
      });
      ahead = cluster_sum_(ahead);
      if (is_decisive(ahead) || unread == 0) return ahead;

      const int stage = min(share, budget), end = unread - block * stage;
      candidates_.for_each_pack<8>({max(end - stage, 0), end}, is_ahead, weigh_pack);
      unread = max(unread - blocks * stage, 0);
    }
  }

  const Candidates& candidates_;
  const Estimator& estimator_;
  ClusterSum cluster_sum_;
  Interval edge_;  // The exact mass that fills the nucleus lies within this.
};

}  // namespace truewarp
