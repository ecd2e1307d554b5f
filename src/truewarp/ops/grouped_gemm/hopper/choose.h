// Picks the tile from the rows of the average expert, which is all that the host knows. An expert with more
// takes several tiles, which run together and share its weights in the L2 cache.
#pragma once

#include "../../gemm/hopper/plan.h"

namespace truewarp::gemm {

constexpr StageShape kGroupedShapes[] = {{64, 4}, {128, 1}, {192, 1}, {256, 1}};

struct GroupedChoice {
  GroupedChoice(const Problem& problem, int64_t experts) {
    constexpr int kMostRows = 2 * kWarpgroupRows;
    const int64_t likely_rows = std::min(problem.rows, 3 * problem.rows / (2 * experts) + 8);
    while (height < std::min<int64_t>(likely_rows, kMostRows)) height *= 2;
    is_streaming = height < kMostRows;

    // While the weights' bytes are the limit, narrow tiles leave the shortest tail.
    const bool fills_tiles = problem.rows > kMostRows * experts;
    shape = kGroupedShapes[height < kWarpgroupRows ? 0 : !fills_tiles ? 1 : problem.halves == 2 ? 2 : 3];
    const int64_t tiles_across = ceil_div(problem.weight_rows(), shape.width);
    // Two blocks side by side share x, which pays only if the sums are long.
    cluster = !is_streaming && problem.depth >= 1024 && tiles_across % 2 == 0 ? 2 : 1;
    areas_across = tiles_across / cluster;

    // The prefetch is a guess, worth making only if most experts have rows. A gated product follows the
    // routing, which leaves the memory idle for longer than another product's end does.
    const int64_t block_bytes = problem.halves == 2 ? 128 << 10 : 32 << 10;
    if (is_streaming && problem.rows >= experts)
      prefetch_row_bytes = std::min(block_bytes / shape.width, 2 * problem.depth);
  }

  int height = 8;
  // Whether a weight is mostly read once.
  bool is_streaming;
  StageShape shape;
  int cluster, areas_across, prefetch_row_bytes = 0;
};

}  // namespace truewarp::gemm
