// Takes the calls that Hopper's kernel can serve. The others go to Triton's, which gives the same bits.
#include <tvm/ffi/string.h>

#include "../../gemm/hopper/launch.cuh"
#include "choose.h"
#include "kernel.cuh"

namespace truewarp::gemm {
namespace {

template <typename T, size_t kIndex = 0>
auto grouped_kernel(StageShape wanted) -> void (*)(GroupedProduct) {
  constexpr StageShape kShape = kGroupedShapes[kIndex];
  if constexpr (kIndex + 1 < std::size(kGroupedShapes)) {
    if (wanted.width != kShape.width) return grouped_kernel<T, kIndex + 1>(wanted);
  }
  return grouped_linear_kernel<T, kShape.width, kShape.chunks>;
}

// As `Matrix::in_chunks`, for a stack of matrices.
std::array<hopper::Extent, 5> in_chunks(Tensor weight, uint32_t halves, StageShape box = {}) {
  const int64_t rows = weight.size(1) / halves, stride = weight.stride(1);
  return {{{kChunk, weight.stride(2), kChunk},
           {rows, stride, box.width / halves},
           {halves, rows * stride, halves},
           {weight.size(2) / kChunk, kChunk, static_cast<uint32_t>(box.chunks)},
           {weight.size(0), weight.stride(0), 1}}};
}

// The dense kernel's plan for as many tiles as there may be, as if they all lay side by side.
Plan plan_of(const Problem& problem, const GroupedChoice& choice, const Groups& groups) {
  const int64_t tiles = groups.most_tiles() * choice.cluster;
  Problem in_one_row = problem;
  in_one_row.rows = choice.height;
  in_one_row.columns = tiles * choice.shape.width / problem.halves;
  // Low tiles seldom fill a slice. With one wave the rooms would lie in the ring, where the kernel has none.
  in_one_row.sliceable &= choice.height >= kWarpgroupRows && tiles > problem.multiprocessors;
  Plan plan(in_one_row, choice.shape, choice.height, 1, choice.cluster);
  plan.last_row = std::max<int64_t>(problem.rows - plan.height, 0);
  plan.last_column = std::max<int64_t>(problem.columns - plan.out_width, 0);
  return plan;
}

bool grouped_linear(Tensor x_tensor, Tensor weight, Tensor offsets, tvm::ffi::Optional<tvm::ffi::String> gate,
                    bool /*fp32_out*/, Tensor out_tensor) {
  if (gate.has_value() && gate.value() != "silu") return false;
  const int halves = gate.has_value() ? 2 : 1;
  const auto x = Matrix::of(x_tensor), out = Matrix::of(out_tensor);
  if (!can_load(x, 1) || !is_in_pairs(out)) return false;
  if (weight.size(1) > kMaxSize || !hopper::can_map(weight, in_chunks(weight, halves))) return false;

  const Problem problem = problem_of(*x, halves, *out);
  const GroupedChoice choice(problem, weight.size(0));
  const Groups groups(offsets, problem.rows, choice.height, choice.areas_across);
  const Plan plan = plan_of(problem, choice, groups);
  const Product product{
      plan,
      Bands{},
      {static_cast<const char*>(weight.data_ptr()), 2 * weight.stride(1), choice.prefetch_row_bytes},
      nullptr,
      output_of(*out),
      hopper::tensor_map(x_tensor, x->in_chunks(1, plan.height, plan.shape.chunks)),
      hopper::tensor_map(weight, in_chunks(weight, halves, plan.shape)),
      slices_of(*out, plan),
  };
  const auto reuse = choice.is_streaming ? hopper::Reuse::kNever : hopper::Reuse::kUsual;
  const bool is_bf16 = x_tensor.dtype().code == kDLBfloat;
  launch_plan(is_bf16 ? grouped_kernel<__nv_bfloat16>(plan.shape) : grouped_kernel<__half>(plan.shape), plan,
              x_tensor, GroupedProduct{product, groups, 2 * weight.stride(0), reuse});
  return true;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_grouped_linear, grouped_linear);

}  // namespace truewarp::gemm
