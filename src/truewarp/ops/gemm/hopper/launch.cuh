// Turns tensors and a plan into a launch.
#pragma once

#include <optional>

#include "product.cuh"
#include "truewarp/cuda/reduce.cuh"

namespace truewarp::gemm {

// A tensor whose leading dimensions amount to one, with adjacent columns.
struct Matrix {
  Tensor tensor;
  int64_t rows, columns, stride;

  static std::optional<Matrix> of(Tensor tensor) {
    Matrix matrix{tensor, 1, tensor.size(-1), 0};
    for (int dimension = tensor.ndim() - 2; dimension >= 0; --dimension) {
      if (tensor.size(dimension) == 1) continue;
      if (matrix.rows == 1) matrix.stride = tensor.stride(dimension);
      if (tensor.stride(dimension) != matrix.stride * matrix.rows) return std::nullopt;
      matrix.rows *= tensor.size(dimension);
    }
    return tensor.stride(-1) == 1 ? std::optional(matrix) : std::nullopt;
  }

  std::array<hopper::Extent, 4> in_chunks(uint32_t halves, uint32_t box_rows = 0,
                                          uint32_t box_chunks = 0) const {
    return {{{kChunk, 1, kChunk},
             {rows / halves, stride, box_rows / halves},
             {halves, rows / halves * stride, halves},
             {columns / kChunk, kChunk, box_chunks}}};
  }

  std::array<hopper::Extent, 2> in_slices(uint32_t box_columns = 1) const {
    return {{{columns, 1, box_columns}, {rows, stride, kWarpRows}}};
  }
};

// Rows and columns are 32-bit coordinates, with room for a tile that starts past the end.
constexpr int64_t kMaxSize = 1 << 30;

inline bool starts_on(Tensor tensor, int bytes) {
  return reinterpret_cast<uintptr_t>(tensor.data_ptr()) % bytes == 0;
}

inline bool can_load(const std::optional<Matrix>& operand, int halves) {
  return operand && operand->tensor.dtype().bits == 16 && operand->rows <= kMaxSize &&
         operand->columns % kChunk == 0 && hopper::can_map(operand->tensor, operand->in_chunks(halves));
}

// A lane holds two neighbouring columns, and moves them together.
inline bool is_in_pairs(const std::optional<Matrix>& matrix) {
  return matrix && matrix->columns % 2 == 0 && matrix->stride % 2 == 0 &&
         starts_on(matrix->tensor, 2 * matrix->tensor.dtype().bits / 8);
}

inline Problem problem_of(const Matrix& x, int halves, const Matrix& out) {
  const bool sliceable = out.tensor.dtype().bits == 16 && out.columns % kPackSize == 0 &&
                         hopper::can_map(out.tensor, out.in_slices());
  return {out.rows, out.columns, x.columns, halves, sliceable, multiprocessors(x.tensor)};
}

inline Bands bands_of(const Plan& plan) {
  // 16 of the largest tiles down and 8 across are about one wave, and a square.
  const int height = std::min(16 / plan.cluster_down, plan.areas_down);
  return {height, Divisor(height * plan.areas_across), Divisor(height), Divisor(plan.areas_down % height)};
}

inline Prefetch prefetch_of(const Matrix& x, const Matrix& weight) {
  // This keeps the memory busy for a short kernel or a launch. More would slow the kernel that still runs,
  // and with many rows the memory is not the limit.
  constexpr int64_t kBytes = 3 << 20;
  const int64_t chunks = std::min(kBytes / weight.rows / kChunkBytes, weight.columns / kChunk);
  return {static_cast<const char*>(weight.tensor.data_ptr()), 2 * weight.stride,
          x.rows <= kFewRows ? static_cast<int>(chunks * kChunkBytes) : 0};
}

inline CUtensorMap slices_of(const Matrix& out, const Plan& plan) {
  if (plan.room_bytes == 0) return {};
  const int columns = slice_columns(plan.out_width);
  const auto swizzle = columns == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                       : columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                       : CU_TENSOR_MAP_SWIZZLE_32B;
  return hopper::tensor_map(out.tensor, out.in_slices(columns), swizzle);
}

inline Output output_of(const Matrix& out) {
  return {out.tensor.data_ptr(), out.stride, static_cast<int>(out.rows), static_cast<int>(out.columns),
          out.tensor.dtype().bits == 32};
}

inline Product product_of(const Plan& plan, const Matrix& x, const Matrix& weight, const MaybeTensor& bias,
                          const Matrix& out) {
  const StageShape shape = plan.shape;
  return {
      plan,
      bands_of(plan),
      prefetch_of(x, weight),
      bias.has_value() ? bias.value().data_ptr() : nullptr,
      output_of(out),
      hopper::tensor_map(x.tensor, x.in_chunks(1, plan.height, shape.chunks)),
      hopper::tensor_map(weight.tensor, weight.in_chunks(plan.halves, shape.width, shape.chunks)),
      slices_of(out, plan),
  };
}

template <typename Arguments>
void launch_plan(void (*kernel)(Arguments), const Plan& plan, Tensor x, const Arguments& arguments,
                 int loading_warps = 1) {
  // Asking for over half keeps two blocks off one multiprocessor while others stand idle.
  const int shared_bytes = std::max(plan.shared_bytes, kMaxSharedBytes / 2 + 1024);
  launch(kernel, x, plan.clusters * plan.cluster, (plan.warps + loading_warps) * kWarpSize, arguments,
         shared_bytes, plan.cluster);
}

inline void run(const Plan& plan, const Matrix& x, const Matrix& weight, const MaybeTensor& bias,
                const Matrix& out) {
  const Kernel kernel =
      x.tensor.dtype().code == kDLBfloat ? bf16_kernel(plan.shape) : fp16_kernel(plan.shape);
  launch_plan(kernel, plan, x.tensor, product_of(plan, x, weight, bias, out));
}

}  // namespace truewarp::gemm
