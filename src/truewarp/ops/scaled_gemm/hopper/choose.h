// Picks the plan that a small model of an H100 expects to be fastest.
#pragma once

#include "../../gemm/hopper/choose.h"
#include "plan.h"

namespace truewarp::scaled_gemm {

inline bool can_serve(const Recipe& recipe, StageShape shape) {
  return has_kernel(recipe.fp8, recipe.scaling, shape.width) &&
         (!recipe.follows_blocks() || kBlockRows % (shape.width / 2) == 0);
}

inline double estimate_cycles(const Problem& problem, const Recipe& recipe, const Plan& plan) {
  return gemm::estimate_cycles(problem, plan);
}

inline Plan choose_plan(const Problem& problem, const Recipe& recipe) {
  const bool x_is_larger = problem.rows >= problem.weight_rows();
  std::optional<Plan> best;
  double least = 0;
  for (const StageShape shape : kStageShapes) {
    if (!can_serve(recipe, shape)) continue;
    for (int most_rows = gemm::kWarpRows; most_rows <= 2 * gemm::kWarpgroupRows; most_rows *= 2) {
      for (const int cluster : {1, 2}) {
        const Plan plan = make_plan(problem, recipe, shape, most_rows, x_is_larger ? 1 : cluster,
                                    x_is_larger ? cluster : 1);
        if (!gemm::is_worth_trying(problem, plan)) continue;
        const double cycles = estimate_cycles(problem, recipe, plan);
        if (best && cycles >= least) continue;
        best = plan;
        least = cycles;
      }
    }
  }
  return *best;
}

}  // namespace truewarp::scaled_gemm
