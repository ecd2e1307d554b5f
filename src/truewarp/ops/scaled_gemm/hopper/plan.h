// Which kernels there are, and what they keep in shared memory beside the dense kernel's ring.
#pragma once

#include "../../gemm/hopper/plan.h"
#include "../scales.h"

namespace truewarp::scaled_gemm {

using gemm::kChunkBytes, gemm::Plan, gemm::Problem, gemm::StageShape;

// How the sums along K meet their scales.
enum class Scaling {
  // int8 without groups, whose sums stay in the tensor cores' accumulator to the end.
  kAtEnd,
  // After each span, with at most one scale of the weights for each half of a tile.
  kByHalves,
  // After each span, for weights whose every row has its own groups.
  kByColumns,
};

// The rows of weights in a block that `kByHalves` can serve.
constexpr int kBlockRows = 128;

constexpr StageShape kStageShapes[] = {{16, 4}, {32, 4},  {48, 2},  {64, 2},
                                       {96, 1}, {128, 1}, {192, 1}, {256, 1}};

// The rarer scalings get fewer kernels, each of which takes a second or two to compile.
constexpr bool has_kernel(bool fp8, Scaling scaling, int width) {
  if (scaling == Scaling::kAtEnd) return !fp8;
  if (scaling == Scaling::kByHalves && fp8) return true;
  return width == 32 || width == 64 || width == 128 || (width == 256 && scaling == Scaling::kByHalves);
}

// What a plan depends on, apart from the sizes.
struct Recipe {
  static Recipe of(bool fp8, int x_group, int weight_rows, int weight_group, bool has_zeros, bool has_bias) {
    const int span = span_of(fp8, x_group, weight_group);
    const Scaling by_spans = weight_group && weight_rows == 1 ? Scaling::kByColumns : Scaling::kByHalves;
    return {fp8,       span ? by_spans : Scaling::kAtEnd, span, x_group > 0, weight_group > 0,
            has_zeros, has_bias || !weight_group};
  }

  bool fp8;
  Scaling scaling;
  int span;
  bool x_has_groups, weight_has_groups, has_zeros;
  // Whether the finished sums get a scale or a bias for each column.
  bool has_terms;

  // Whether each half of a tile must lie within one block of weights.
  bool follows_blocks() const { return scaling == Scaling::kByHalves && weight_has_groups; }
};

// The plan's reserve, in offsets from its start: the terms' two barriers, a scale and a bias for each column,
// the sum of each column's weights, and then each stage's scales as [span][column] and [span][row].
struct Extras {
  Extras(const Recipe& recipe, StageShape shape, int height) {
    const int spans = recipe.span ? shape.chunks * kChunkBytes / recipe.span : 0;
    const int columns = !recipe.weight_has_groups ? 0 : recipe.follows_blocks() ? 2 : shape.width;
    weight_sums = kTerms + recipe.has_terms * shape.width * 2 * sizeof(float);
    weight_scales = weight_sums + recipe.has_zeros * shape.width * sizeof(int);
    x_scales = weight_scales + spans * pitch(columns) * sizeof(float);
    stage_bytes = spans * (pitch(columns) + pitch(recipe.x_has_groups * height)) * sizeof(float);
  }

  // From one span's scales to the next's, with a gap that spreads the spans over the banks.
  static TW_INLINE constexpr int pitch(int scales) { return scales > 2 ? scales + 2 : scales; }

  gemm::Reserve reserve() const { return {stage_bytes, weight_scales}; }

  static constexpr int kTerms = 2 * sizeof(uint64_t);
  int weight_sums, weight_scales, x_scales, stage_bytes;
};

// Makes the last tiles of an output with these columns start where `recipe` allows.
inline void end_at(Plan& plan, const Recipe& recipe, int64_t columns) {
  plan.last_column = recipe.follows_blocks() ? (columns - 1) / plan.out_width * plan.out_width
                                             : std::max<int64_t>(columns - plan.out_width, 0);
}

inline Plan make_plan(const Problem& problem, const Recipe& recipe, StageShape shape, int most_rows, int down,
                      int across) {
  const int height = Plan(problem, shape, most_rows, down, across).height;
  Plan plan(problem, shape, most_rows, down, across, Extras(recipe, shape, height).reserve());
  end_at(plan, recipe, problem.columns);
  return plan;
}

}  // namespace truewarp::scaled_gemm
