// Prints the Hopper GEMM's kernels, and then its plan for each line of "rows columns depth halves".
#include <iostream>

#include "gemm/hopper/choose.h"

int main() {
  using namespace truewarp::gemm;
  for (const StageShape shape : kStageShapes) std::cout << shape.width << 'x' << shape.chunks << ' ';
  std::cout << '\n';
  Problem problem{0, 0, 0, 1, true, 132};
  while (std::cin >> problem.rows >> problem.columns >> problem.depth >> problem.halves) {
    const Plan plan = choose_plan(problem);
    std::cout << plan.shape.width << 'x' << plan.shape.chunks << ' ' << plan.height << ' '
              << plan.cluster_down << ' ' << plan.cluster_across << ' ' << plan.waves << ' '
              << plan.areas_down << ' ' << plan.barriers_offset + kBarrierBytes << '\n';
  }
}
