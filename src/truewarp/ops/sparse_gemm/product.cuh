// What the sparse kernels share. Only the left operand of a tensor core may be sparse, so they compute the
// output's transpose: a warp holds 16 of its columns, for some multiple of 8 of its rows.
#pragma once

#include "truewarp/cuda/any_floats.cuh"
#include "truewarp/cuda/launch.cuh"
#include "truewarp/cuda/reduce.cuh"

namespace truewarp::sparse_gemm {

// An instruction takes 64 of K: 32 codes, and two words of places, from each row of weights.
constexpr int kMmaDepth = 64, kMmaCodes = 32, kMmaWords = 2;
constexpr int kWarpColumns = 16;
// Sums leave the tensor cores' narrow accumulator as often as those of dense FP8 do. At twice this span the
// largest errors are over twice torch's.
constexpr int kSpan = 128, kSpanMmas = kSpan / kMmaDepth;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

// The row of the warp's weights, and the word, whose places this lane gives to an instruction.
__device__ __forceinline__ int places_row() { return lane() / 4 + lane() % 2 * 8; }
__device__ __forceinline__ int places_word() { return lane() / 2 % 2; }

// A number for each row of an operand.
struct RowScales {
  explicit RowScales(Tensor scales)
      : data(static_cast<const float*>(scales.data_ptr())), stride(scales.stride(0)) {}

  __device__ float operator[](int row) const { return data[row * stride]; }

  const float* data;
  int64_t stride;
};

struct Output {
  Output(Tensor x_scales, Tensor weight_scales, const MaybeTensor& bias, Tensor out)
      : x_scales(x_scales),
        weight_scales(weight_scales),
        bias(bias),
        values(out),
        rows(out.size(0)),
        columns(out.size(1)),
        is_in_fours(out.dtype().bits == 16 && out.stride(1) == 1 && (out.stride(0) | out.size(1)) % 4 == 0 &&
                    reinterpret_cast<uintptr_t>(out.data_ptr()) % sizeof(uint2) == 0) {
    if (std::max(out.size(0), out.size(1)) > 1 << 30)
      TVM_FFI_THROW(ValueError) << "a sparse product may have 2^30 rows and columns";
  }

  RowScales x_scales, weight_scales;
  AnyFloats bias, values;
  int rows, columns;
  // Whether a lane can store four neighbouring 16-bit values at once.
  bool is_in_fours;
};

// Scales and stores a warp's totals. Made before the products, its loads hide behind them.
//
// Lane l's total i is for column l / 4 + 8 * (i / 2 % 2), and for row 8 * (i / 4) + 2 * (l % 4) + i % 2.
template <int kRows>
class Epilogue {
 public:
  Epilogue() = default;

  __device__ __forceinline__ Epilogue(const Output& out, int row, int column) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      of_rows_[i] = out.x_scales[min(row + i * kWarpSize + lane(), out.rows - 1)];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = min(column + lane() / 4 + 8 * half, out.columns - 1);
      of_columns_[half] = out.weight_scales[own];
      biases_[half] = out.bias[own];
    }
  }

  __device__ __forceinline__ void store(const Output& out, int row, int column,
                                        float (&totals)[kRows / 2]) const {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int own = 8 * (i / 4) + 2 * (lane() % 4) + i % 2, half = i / 2 % 2;
      const float of_row = __shfl_sync(kWholeWarp, of_rows_[i / 16], own % kWarpSize);
      totals[i] = __fadd_rn(__fmul_rn(__fmul_rn(totals[i], of_row), of_columns_[half]), biases_[half]);
    }
    out.values.visit([&](auto* values) {
      if constexpr (sizeof(*values) == 2) {
        if (out.is_in_fours) return store_fours(out, values, row, column, totals);
      }
      store_each(out, values, row + 2 * (lane() % 4), column + lane() / 4, totals);
    });
  }

 private:
  static constexpr int kHeld = ceil_div(kRows, kWarpSize);

  template <typename T>
  static __device__ __forceinline__ void store_each(const Output& out, T* values, int row, int column,
                                                    const float (&totals)[kRows / 2]) {
    values += row * out.values.row_stride + column * out.values.step;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const int down = 8 * (i / 4) + i % 2, across = i / 2 % 2 * 8;
      if (row + down < out.rows && column + across < out.columns)
        values[down * out.values.row_stride + across * out.values.step] = static_cast<T>(totals[i]);
    }
  }

  // Returns the pair that this lane holds once the warp's 8x8 matrix of such pairs is transposed.
  template <typename T>
  static __device__ __forceinline__ uint32_t round_and_transpose(float first, float second) {
    const T pair[] = {static_cast<T>(first), static_cast<T>(second)};
    uint32_t word;
    memcpy(&word, pair, sizeof(word));
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
    return word;
  }

  // Neighbouring lanes swap a pair, after which each store fills whole sectors.
  template <typename T>
  static __device__ __forceinline__ void store_fours(const Output& out, T* values, int row, int column,
                                                     const float (&totals)[kRows / 2]) {
    const bool odd = lane() % 2;
    row += lane() / 4;
    column += 8 * odd + lane() / 2 % 2 * 4;
    values += row * out.values.row_stride + column;
#pragma unroll
    for (int i = 0; i < kRows / 2; i += 4) {
      const uint32_t left = round_and_transpose<T>(totals[i], totals[i + 1]);
      const uint32_t right = round_and_transpose<T>(totals[i + 2], totals[i + 3]);
      const uint32_t swapped = __shfl_xor_sync(kWholeWarp, odd ? left : right, 1);
      if (row + 2 * i < out.rows && column < out.columns) {
        *reinterpret_cast<uint2*>(values + 2 * i * out.values.row_stride) =
            odd ? uint2{swapped, right} : uint2{left, swapped};
      }
    }
  }

  float of_rows_[kHeld], of_columns_[2], biases_[2];
};

}  // namespace truewarp::sparse_gemm
