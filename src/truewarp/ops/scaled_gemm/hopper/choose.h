// Picks the plan that a small model of an H100 expects to be fastest.
#pragma once

#include <vector>

#include "../../gemm/hopper/choose.h"
#include "plan.h"

namespace truewarp::scaled_gemm {

inline bool can_serve(const Recipe& recipe, StageShape shape) {
  return has_kernel(recipe.fp8, recipe.scaling, shape.width) &&
         (!recipe.follows_blocks() || kBlockRows % (shape.width / 2) == 0);
}

// A chunk of codes takes as long as a chunk of 16-bit values, and then the tensor cores wait for each span to
// be scaled. Like the dense kernel's, the constants are fitted to timings of rival plans.
inline double estimate_cycles(const Problem& problem, const Recipe& recipe, const Plan& plan) {
  constexpr gemm::Starts kStarts{260, 380};
  constexpr double kWait = 50, kScalingPerColumn = 0.5;
  const double spans = recipe.span ? kChunkBytes / recipe.span : 0;
  const double step = spans * (kWait + kScalingPerColumn * plan.shape.width * plan.shape.chunks);
  return gemm::estimate_cycles(problem, plan, kStarts) + step * plan.steps * plan.waves;
}

inline Plan choose_plan(const Problem& problem, const Recipe& recipe) {
  std::vector<StageShape> shapes;
  for (const StageShape shape : kStageShapes) {
    if (can_serve(recipe, shape)) shapes.push_back(shape);
  }
  return gemm::fastest_plan(
      problem, shapes, [&](auto... choices) { return make_plan(problem, recipe, choices...); },
      [&](const Plan& plan) { return estimate_cycles(problem, recipe, plan); });
}

}  // namespace truewarp::scaled_gemm
