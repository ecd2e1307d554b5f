// Picks the plan that a small model of an H100 expects to be fastest.
#pragma once

#include <optional>

#include "plan.h"

namespace truewarp::gemm {

// The cycles that it costs to launch clusters, and to fill more than half the device. A grid that leaves half
// of it free lets the next kernel set itself up there.
struct Starts {
  double in_clusters = 660, late = 930;
};

// A multiprocessor's cycles, leaving out what every plan pays alike, such as the operands' first reading.
// The constants are fitted to timings of rival plans from 1 to 2,048 rows, and serve only to rank them.
inline double estimate_cycles(const Problem& problem, const Plan& plan, Starts starts = {}) {
  // A chunk is four dependent wgmma instructions. A lone warpgroup also pauses between stages.
  constexpr double kLeastChunk = 150, kChunkBase = 21, kChunkPerColumn = 2, kPause = 60;
  // A chunk's row takes time to enter the multiprocessor, and time from the L2 cache that all share. The
  // larger operand's rows cost more there, as more of them are still on their way from memory.
  constexpr double kIntake = 2.1, kCache = 0.071, kCacheMiss = 0.3;
  constexpr double kEpiloguePerColumn = 3;

  const double width = plan.shape.width, height = plan.height;
  const int warpgroups = plan.warps * kWarpRows / kWarpgroupRows;
  const bool fills_device = 2 * plan.clusters * plan.cluster > problem.multiprocessors;
  const double multiplying = warpgroups * std::max(kLeastChunk, kChunkBase + kChunkPerColumn * width);
  const double pause = warpgroups == 1 ? kPause / plan.shape.chunks : 0;
  // With many rows most loads hit the cache, which keeps up with half the device.
  const bool is_fed = !fills_device && problem.rows > kFewRows;
  const double chunk = is_fed ? multiplying : std::max(multiplying + pause, kIntake * (height + width));

  const double x_share = static_cast<double>(problem.rows) / (problem.rows + problem.weight_rows());
  const double area_cache = (kCache + kCacheMiss * x_share) * height * plan.cluster_down +
                            (kCache + kCacheMiss * (1 - x_share)) * width * plan.cluster_across;
  const double cache = area_cache * plan.areas() / problem.multiprocessors;

  return plan.steps * plan.shape.chunks * (plan.waves * chunk + cache) +
         kEpiloguePerColumn * plan.waves * warpgroups * width + starts.in_clusters * (plan.cluster - 1) +
         starts.late * fills_device;
}

inline bool is_worth_trying(const Problem& problem, const Plan& plan) {
  if (plan.stages < std::min(plan.steps, 3)) return false;
  // At this width, stages of one chunk only win where two blocks take turns to load the weights.
  if (plan.shape.width == 64 && plan.shape.chunks == 1 && plan.cluster_down == 1) return false;
  return plan.cluster == 1 || problem.rows > kWarpgroupRows;
}

// `make(shape, most_rows, down, across)` gives a plan, and `estimate(plan)` its cycles.
template <typename Shapes, typename Make, typename Estimate>
Plan fastest_plan(const Problem& problem, const Shapes& shapes, Make make, Estimate estimate) {
  // Sharing the smaller operand ties two blocks together for little gain.
  const bool x_is_larger = problem.rows >= problem.weight_rows();
  std::optional<Plan> best;
  double least = 0;
  for (const StageShape shape : shapes) {
    for (int most_rows = kWarpRows; most_rows <= 2 * kWarpgroupRows; most_rows *= 2) {
      for (const int cluster : {1, 2}) {
        const Plan plan = make(shape, most_rows, x_is_larger ? 1 : cluster, x_is_larger ? cluster : 1);
        if (!is_worth_trying(problem, plan)) continue;
        const double cycles = estimate(plan);
        if (best && cycles >= least) continue;
        best = plan;
        least = cycles;
      }
    }
  }
  return *best;
}

template <size_t kCount>
Plan choose_plan(const Problem& problem, const StageShape (&shapes)[kCount]) {
  const auto make = [&](auto... choices) { return Plan(problem, choices...); };
  return fastest_plan(problem, shapes, make,
                      [&](const Plan& plan) { return estimate_cycles(problem, plan); });
}

inline Plan choose_plan(const Problem& problem) { return choose_plan(problem, kStageShapes); }

}  // namespace truewarp::gemm
