// Picks the plan that a small model of an H100 expects to be fastest.
#pragma once

#include <optional>
#include <utility>

#include "plan.h"

namespace truewarp::gemm {

// A multiprocessor's cycles, leaving out what every plan pays alike, such as the weights' way from memory.
// The constants are fitted to timings of all plans, from 1 to 4,096 rows.
inline double estimate_cycles(const Problem& problem, const Plan& plan) {
  // A chunk is four dependent wgmma instructions, and a lone warpgroup also pauses between stages.
  constexpr double kLeastChunk = 110, kChunkForX = 8, kChunkPerColumn = 2, kPause = 56;
  // A row of a chunk takes time to enter the multiprocessor, and time from the L2 cache that all share.
  constexpr double kIntake = 1.43, kCacheForX = 0.17, kCacheForWeights = 0.37;
  constexpr double kEpiloguePerColumn = 3, kClusterLaunch = 550;

  const double width = plan.shape.width, height = plan.height;
  const int warpgroups = plan.warps * kWarpRows / kWarpgroupRows;
  const double multiplying = warpgroups * std::max(kLeastChunk, kChunkForX + kChunkPerColumn * width) +
                             (warpgroups == 1 ? kPause / plan.shape.chunks : 0);
  const double chunk = std::max(multiplying, kIntake * (height + width));
  const double cache =
      plan.areas() *
      (kCacheForX * height * plan.cluster_down + kCacheForWeights * width * plan.cluster_across) /
      problem.multiprocessors;
  return plan.steps * plan.shape.chunks * (plan.waves * chunk + cache) +
         kEpiloguePerColumn * plan.waves * warpgroups * width + kClusterLaunch * (plan.cluster - 1);
}

inline bool is_worth_trying(const Problem& problem, const Plan& plan) {
  if (plan.stages < std::min(plan.steps, 3)) return false;
  // Blocks that take turns at loading do better with small stages, and a lone block with large ones.
  if (plan.shape.width == 64 && plan.shape.chunks * plan.cluster != 2) return false;
  return plan.cluster == 1 || problem.rows > kWarpgroupRows;
}

inline Plan choose_plan(const Problem& problem) {
  std::optional<Plan> best;
  double least = 0;
  for (const StageShape shape : kStageShapes) {
    for (int most_rows = kWarpRows; most_rows <= 2 * kWarpgroupRows; most_rows *= 2) {
      for (const auto& [down, across] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
        const Plan plan(problem, shape, most_rows, down, across);
        if (!is_worth_trying(problem, plan)) continue;
        const double cycles = estimate_cycles(problem, plan);
        if (!best || cycles < least) best = plan, least = cycles;
      }
    }
  }
  return *best;
}

}  // namespace truewarp::gemm
