// Takes the calls that Hopper's kernel can serve. The others go to Triton's, which gives the same bits.
#include <tvm/ffi/string.h>

#include <map>

#include "../../gemm/hopper/launch.cuh"
#include "arguments.cuh"
#include "choose.h"

namespace truewarp::scaled_gemm {
namespace {

using gemm::Matrix;

// Rows of codes, taken in pairs so that the dense kernel's chunks and maps describe them.
class Codes {
 public:
  Codes(Tensor codes, int halves) : codes_(codes), halves_(halves) {
    pairs_.data = codes.data_ptr();
    pairs_.device = codes.device();
    pairs_.dtype = {kDLUInt, 16, 1};
  }

  Matrix matrix() const { return {&pairs_, codes_.size(-2), codes_.size(-1) / 2, codes_.stride(-2) / 2}; }

  bool can_load() const {
    const bool in_pairs =
        codes_.stride(-1) == 1 && (codes_.size(-1) | codes_.stride(-2) | codes_.stride(0)) % 2 == 0;
    return in_pairs && std::max(codes_.size(-2), codes_.size(-1)) <= gemm::kMaxSize &&
           hopper::can_map(&pairs_, extents(0));
  }

  CUtensorMap map(int box_rows) const { return hopper::tensor_map(&pairs_, extents(box_rows)); }

 private:
  std::array<hopper::Extent, 4> extents(uint32_t box_rows) const {
    const auto [tensor, rows, columns, stride] = matrix();
    return {{{columns, 1, gemm::kChunk},
             {rows / halves_, stride, box_rows / halves_},
             {halves_, rows / halves_ * stride, halves_},
             {codes_.ndim() > 2 ? codes_.size(0) : 1, codes_.stride(0) / 2, 1}}};
  }

  Tensor codes_;
  uint32_t halves_;
  DLTensor pairs_ = {};
};

Float float_of(Tensor tensor) {
  return tensor.dtype().bits == 32          ? Float::kFp32
         : tensor.dtype().code == kDLBfloat ? Float::kBf16
                                            : Float::kFp16;
}

Kernel kernel_for(const Recipe& recipe, int width) {
  switch (recipe.scaling) {
    case Scaling::kAtEnd:
      return find_kernel<false, Scaling::kAtEnd>(width);
    case Scaling::kByHalves:
      return (recipe.fp8 ? find_kernel<true, Scaling::kByHalves>
                         : find_kernel<false, Scaling::kByHalves>)(width);
    default:
      return (recipe.fp8 ? find_kernel<true, Scaling::kByColumns>
                         : find_kernel<false, Scaling::kByColumns>)(width);
  }
}

// A model asks the same few questions in every layer.
const Plan& remembered_plan(const Problem& problem, const Recipe& recipe) {
  constexpr size_t kMaxPlans = 4096;
  thread_local std::map<std::array<int64_t, 13>, Plan> plans;
  const auto& [rows, columns, depth, halves, sliceable, multiprocessors] = problem;
  const auto& [fp8, scaling, span, x_has_groups, weight_has_groups, has_zeros, has_terms] = recipe;
  const std::array<int64_t, 13> key{rows,
                                    columns,
                                    depth,
                                    halves,
                                    sliceable,
                                    multiprocessors,
                                    fp8,
                                    static_cast<int>(scaling),
                                    span,
                                    x_has_groups,
                                    weight_has_groups,
                                    has_zeros,
                                    has_terms};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMaxPlans) plans.clear();
  return plans.emplace(key, choose_plan(problem, recipe)).first->second;
}

// Only the device knows each expert's rows, so the tiles are as high as twice their mean.
Plan plan_for_experts(Problem problem, const Recipe& recipe, Tensor offsets, std::optional<Groups>& groups) {
  constexpr StageShape kNarrow{64, 2}, kMiddling{128, 1}, kWide{256, 1};
  const int64_t rows = problem.rows, columns = problem.columns, experts = offsets.size(0) - 1;
  const int height = std::max(8, power_of_two_for(std::min(rows, 2 * rows / experts + 4), 128));
  const StageShape shape = height <= 16 ? kNarrow : can_serve(recipe, kWide) ? kWide : kMiddling;
  const int out_width = shape.width / problem.halves;
  groups.emplace(offsets, rows, height, ceil_div(columns, out_width));

  // To the plan, all tiles lie side by side.
  problem.rows = height;
  problem.columns = groups->most_tiles() * out_width;
  problem.sliceable &= height > 32;
  Plan plan = make_plan(problem, recipe, shape, height, 1, 1);
  plan.last_row = std::max<int64_t>(rows - height, 0);
  end_at(plan, recipe, columns);
  return plan;
}

bool multiply(Tensor x_tensor, Tensor x_scales, const MaybeTensor& x_zeros, Tensor weight_tensor,
              Tensor weight_scales, const MaybeTensor& bias, const MaybeTensor& offsets, int x_group,
              int weight_rows, int weight_group, int halves, Tensor out_tensor) {
  const Codes x(x_tensor, 1), weight(weight_tensor, halves);
  const auto out = Matrix::of(out_tensor);
  const Recipe recipe =
      Recipe::of(is_fp8(x_tensor), x_group, weight_rows, weight_group, x_zeros.has_value(), bias.has_value());
  if (!x.can_load() || !weight.can_load() || !gemm::is_in_pairs(out) || (recipe.span && recipe.has_zeros))
    return false;
  // A gate that ends within a block leaves the tiles of its two halves at unlike places in theirs.
  if (recipe.follows_blocks() && (weight_rows != kBlockRows || (halves == 2 && out->columns % kBlockRows)))
    return false;

  const Problem problem = gemm::problem_of(x.matrix(), halves, *out);
  std::optional<Groups> groups;
  const Plan plan = offsets.has_value() ? plan_for_experts(problem, recipe, offsets.value(), groups)
                                        : remembered_plan(problem, recipe);

  const gemm::Product product{plan,
                              gemm::bands_of(plan),
                              gemm::prefetch_of(x.matrix(), weight.matrix()),
                              bias.has_value() ? bias.value().data_ptr() : nullptr,
                              gemm::output_of(*out),
                              x.map(plan.height),
                              weight.map(plan.shape.width),
                              gemm::slices_of(*out, plan)};
  const Arguments arguments{product,
                            {x_scales, x_zeros, weight_scales, x_group, weight_rows, weight_group},
                            recipe,
                            {recipe, plan.shape, plan.height},
                            groups,
                            static_cast<int>(x_tensor.size(1)),
                            bias.has_value() ? bias.value().stride(0) : 0,
                            float_of(bias.has_value() ? bias.value() : out_tensor),
                            float_of(out_tensor)};
  gemm::launch_plan(kernel_for(recipe, plan.shape.width), plan, x_tensor, arguments,
                    hopper::kWarpgroupSize / kWarpSize);
  return true;
}

bool linear(Tensor x, Tensor x_scales, MaybeTensor x_zeros, Tensor weight, Tensor weight_scales,
            MaybeTensor bias, MaybeTensor offsets, int x_group, int weight_rows, int weight_group,
            Tensor out) {
  return multiply(x, x_scales, x_zeros, weight, weight_scales, bias, offsets, x_group, weight_rows,
                  weight_group, 1, out);
}

bool gated_linear(Tensor x, Tensor x_scales, MaybeTensor x_zeros, Tensor weight, Tensor weight_scales,
                  MaybeTensor bias, MaybeTensor offsets, int x_group, int weight_rows, int weight_group,
                  tvm::ffi::String kind, Tensor out) {
  return kind == "silu" && float_of(out) != Float::kFp32 &&
         multiply(x, x_scales, x_zeros, weight, weight_scales, bias, offsets, x_group, weight_rows,
                  weight_group, 2, out);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_scaled_linear, linear);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_scaled_gated_linear, gated_linear);

}  // namespace truewarp::scaled_gemm
