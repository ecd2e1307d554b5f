// The sparse product on mma.sp, for Ada and Blackwell. It is not tuned: each warp reads its operands
// straight from global memory, and one tile serves every number of rows.
#include "../product.cuh"

namespace truewarp::sparse_gemm {
namespace {

constexpr int kRows = 32, kWarps = 4;

// The operands' rows are contiguous and aligned.
struct Product {
  const uint8_t *x, *weight;
  int64_t x_stride, weight_stride;
  int depth, tiles_down;
  Output out;
};

__device__ __forceinline__ uint32_t word_at(const uint8_t* row, int word) {
  return reinterpret_cast<const uint32_t*>(row)[word];
}

__device__ __forceinline__ void multiply(float* sums, const uint32_t (&codes)[4], uint32_t places,
                                         const uint32_t (&x)[4]) {
  asm volatile(
      "mma.sp::ordered_metadata.sync.aligned.m16n8k64.row.col.f32.e4m3.e4m3.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(codes[0]), "r"(codes[1]), "r"(codes[2]), "r"(codes[3]), "r"(x[0]), "r"(x[1]), "r"(x[2]),
        "r"(x[3]), "r"(places));
}

__global__ void __launch_bounds__(kWarps* kWarpSize) linear_kernel(const __grid_constant__ Product product) {
  await_inputs();
  admit_next_kernel();
  const Output& out = product.out;
  const int row = blockIdx.x % product.tiles_down * kRows;
  const int column = (blockIdx.x / product.tiles_down * kWarps + threadIdx.x / kWarpSize) * kWarpColumns;
  if (column >= out.columns) return;
  // Rows past an edge repeat the last one, and reach only totals that are not stored.
  const auto weight_row = [&](int i) {
    return product.weight + min(column + i, out.columns - 1) * product.weight_stride;
  };
  const auto x_row = [&](int i) { return product.x + min(row + i, out.rows - 1) * product.x_stride; };
  const uint8_t* places = weight_row(places_row()) + product.depth / 2;
  const int group = lane() / 4, quarter = lane() % 4, mmas = product.depth / kMmaDepth;
  const Epilogue<kRows> epilogue(out, row, column);

  float totals[kRows / 2] = {};
#pragma unroll 1
  for (int first = 0; first < mmas; first += kSpanMmas) {
    float sums[kRows / 2] = {};
#pragma unroll 1
    for (int mma = first; mma < first + kSpanMmas; ++mma) {
      uint32_t codes[4], x[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        codes[i] = word_at(weight_row(group + i % 2 * 8) + mma * kMmaCodes, i / 2 * 4 + quarter);
      const uint32_t word = word_at(places, mma * kMmaWords + places_word());
#pragma unroll
      for (int down = 0; down < kRows; down += 8) {
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = word_at(x_row(down + group) + mma * kMmaDepth, 4 * i + quarter);
        multiply(sums + down / 2, codes, word, x);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) totals[i] += sums[i];
  }
  epilogue.store(out, row, column, totals);
}

void linear(Tensor x, Tensor x_scales, Tensor weight, Tensor weight_scales, MaybeTensor bias, Tensor out) {
  const Product product{static_cast<const uint8_t*>(x.data_ptr()),
                        static_cast<const uint8_t*>(weight.data_ptr()),
                        x.stride(0),
                        weight.stride(0),
                        static_cast<int>(x.size(1)),
                        static_cast<int>(ceil_div(x.size(0), kRows)),
                        Output(x_scales, weight_scales, bias, out)};
  const int64_t tiles = product.tiles_down * ceil_div(out.size(1), kWarps * kWarpColumns);
  launch(linear_kernel, out, tiles, kWarps * kWarpSize, product);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(sparse_linear, linear);

}  // namespace truewarp::sparse_gemm
