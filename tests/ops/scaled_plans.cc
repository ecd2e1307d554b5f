// For each line of "rows columns depth halves fp8 x_group weight_rows weight_group", prints the 8-bit
// product's plan on Hopper, and the widths that could have served it.
#include <iostream>

#include "scaled_gemm/hopper/choose.h"

int main() {
  using namespace truewarp::scaled_gemm;
  Problem problem{0, 0, 0, 1, true, 132};
  int fp8, x_group, weight_rows, weight_group;
  while (std::cin >> problem.rows >> problem.columns >> problem.depth >> problem.halves >> fp8 >> x_group >>
         weight_rows >> weight_group) {
    problem.depth /= 2;
    const Recipe recipe = Recipe::of(fp8, x_group, weight_rows, weight_group, true, true);
    const Plan plan = choose_plan(problem, recipe);
    std::cout << plan.shape.width << ' ' << plan.cluster << ' ' << plan.stages << ' ' << plan.shared_bytes;
    for (const StageShape shape : kStageShapes) {
      if (can_serve(recipe, shape)) std::cout << ' ' << shape.width;
    }
    std::cout << '\n';
  }
}
