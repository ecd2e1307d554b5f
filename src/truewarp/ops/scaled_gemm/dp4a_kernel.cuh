// The int8 product on dp4a, which adds four products to an int32, for GPUs before Ampere.
//
// A thread owns its outputs from the first of K to the last, and so applies the scales of the spans in the
// reference's order. The sums themselves are exact, so every tile has the bits of every other int8 kernel.
#pragma once

#include "dp4a_stage.cuh"
#include "truewarp/cuda/any_floats.cuh"
#include "truewarp/cuda/groups.cuh"
#include "truewarp/cuda/overlap.cuh"

namespace truewarp::scaled_gemm::dp4a {

// `kDown` by `kAcross` threads, each with `kEachDown` by `kEachAcross` outputs, take `kStep` of K at a time.
// A thread's rows and columns are spaced by the threads' counts, so that neighbours read neighbouring rows.
template <int kDown_, int kAcross_, int kEachDown_, int kEachAcross_, int kStep_>
struct Tile {
  static constexpr int kDown = kDown_, kAcross = kAcross_, kEachDown = kEachDown_, kEachAcross = kEachAcross_;
  static constexpr int kStep = kStep_, kThreads = kDown * kAcross;
  static constexpr int kRows = kDown * kEachDown, kColumns = kAcross * kEachAcross;

  static __device__ __forceinline__ int row(int i) { return threadIdx.x / kAcross + i * kDown; }
  static __device__ __forceinline__ int column(int j) { return threadIdx.x % kAcross + j * kAcross; }
};

struct Product {
  Codes x, weight;
  Scales scales;
  AnyFloats bias, out;
  int rows, columns;
  // The products that are summed before a scale is applied, less one: a power of two's mask.
  uint32_t span_mask;
  bool has_experts;
  union {
    int tiles_down;
    Groups groups;
  };
};

__device__ __forceinline__ int dot(int a, int b, int sum) {
#ifdef __HIPCC__
  for (int bit = 0; bit < 32; bit += 8) sum += static_cast<int8_t>(a >> bit) * static_cast<int8_t>(b >> bit);
  return sum;
#else
  return __dp4a(a, b, sum);
#endif
}

__device__ __forceinline__ int dot(int4 a, int4 b, int sum) {
  return dot(a.w, b.w, dot(a.z, b.z, dot(a.y, b.y, dot(a.x, b.x, sum))));
}

template <typename Shape>
__device__ __forceinline__ GroupTile find_tile(const Product& product) {
  if (product.has_experts) return GroupWalk(product.groups).find(blockIdx.x);
  // Blocks that run together read the same weights.
  const int first = blockIdx.x % product.tiles_down * Shape::kRows;
  return {0, first, min(first + Shape::kRows, product.rows),
          static_cast<int>(blockIdx.x / product.tiles_down)};
}

template <typename Shape, typename Total>
__device__ __forceinline__ void finish(const Product& product, Band rows, Band columns, Total total) {
  const Scales& scales = product.scales;
  float of_column[Shape::kEachAcross], bias[Shape::kEachAcross];
#pragma unroll
  for (int j = 0; j < Shape::kEachAcross; ++j) {
    const int column = columns.first + min(Shape::column(j), columns.count - 1);
    of_column[j] = scales.weight.has_groups() ? 1.0f : scales.weight.at(columns.expert, column, 0);
    bias[j] = product.bias[column];
  }
  product.out.visit([&](auto* out) {
    using T = std::remove_pointer_t<decltype(out)>;
#pragma unroll
    for (int i = 0; i < Shape::kEachDown; ++i) {
      if (Shape::row(i) >= rows.count) return;
      const int row = rows.first + Shape::row(i);
      const float of_row = scales.x.has_groups() ? 1.0f : scales.x.at(0, row, 0);
      T* target = out + row * product.out.row_stride + columns.first * product.out.step;
#pragma unroll
      for (int j = 0; j < Shape::kEachAcross; ++j) {
        const float value = __fadd_rn(__fmul_rn(__fmul_rn(total(i, j), of_row), of_column[j]), bias[j]);
        if (Shape::column(j) < columns.count)
          target[Shape::column(j) * product.out.step] = static_cast<T>(value);
      }
    }
  });
}

// With `kSpans` the operands may have groups and zero points, which takes twice the registers.
template <typename Shape, bool kSpans>
__global__ void __launch_bounds__(Shape::kThreads) multiply(const __grid_constant__ Product product) {
  constexpr int kDown = Shape::kEachDown, kAcross = Shape::kEachAcross, kThreads = Shape::kThreads;
  constexpr int kVectors = Shape::kStep / kVector, kChunks = Shape::kStep / kChunk;
  Share<int4, Shape::kRows, kVectors, kThreads> next_x;
  Share<int4, Shape::kColumns, kVectors, kThreads> next_weights;
  Share<int, Shape::kRows, kChunks, kThreads> next_zeros;
  Share<float, Shape::kRows, kChunks, kThreads> next_x_scales;
  Share<float, Shape::kColumns, kChunks, kThreads> next_weight_scales;
  __shared__ typename decltype(next_x)::Staged x;
  __shared__ typename decltype(next_weights)::Staged weights;
  __shared__ typename decltype(next_zeros)::Staged zeros;
  __shared__ typename decltype(next_x_scales)::Staged x_scales;
  __shared__ typename decltype(next_weight_scales)::Staged weight_scales;

  await_inputs();
  admit_next_kernel();
  const GroupTile tile = find_tile<Shape>(product);
  if (!tile) return;
  const int depth = product.x.depth, first_column = tile.across * Shape::kColumns;
  const Band rows{0, tile.first_row, tile.end_row - tile.first_row};
  const Band columns{tile.expert, first_column, min(Shape::kColumns, product.columns - first_column)};
  const Scales& scales = product.scales;
  const bool has_zeros = kSpans && scales.zeros;

  int sums[kDown][kAcross] = {}, weight_sums[kAcross] = {};
  float totals[kDown][kAcross] = {};
  const auto add_vector = [&](int vector) {
    int4 of_column[kAcross];
#pragma unroll
    for (int j = 0; j < kAcross; ++j) of_column[j] = weights[Shape::column(j)][vector];
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      const int4 of_row = x[Shape::row(i)][vector];
#pragma unroll
      for (int j = 0; j < kAcross; ++j) sums[i][j] = dot(of_row, of_column[j], sums[i][j]);
    }
    if (!has_zeros) return;
    constexpr int kOnes = 0x01010101;
#pragma unroll
    for (int j = 0; j < kAcross; ++j)
      weight_sums[j] = dot(int4{kOnes, kOnes, kOnes, kOnes}, of_column[j], weight_sums[j]);
  };
  const auto end_span = [&](int chunk) {
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const int sum = sums[i][j] - zeros[Shape::row(i)][chunk] * weight_sums[j];
        const float scale = __fmul_rn(x_scales[Shape::row(i)][chunk], weight_scales[Shape::column(j)][chunk]);
        totals[i][j] = fmaf(static_cast<float>(sum), scale, totals[i][j]);
        sums[i][j] = 0;
      }
      weight_sums[j] = 0;
    }
  };

  // The first pass only fetches.
#pragma unroll 1
  for (int k = -Shape::kStep; k < depth; k += Shape::kStep) {
    const int next = k + Shape::kStep;
    fetch_codes(next_x, product.x, rows, next);
    fetch_codes(next_weights, product.weight, columns, next);
    if constexpr (kSpans) {
      fetch_blocks(next_zeros, scales.zeros, has_zeros, 0, rows, next, depth);
      fetch_blocks(next_x_scales, scales.x, scales.x.has_groups(), 1.0f, rows, next, depth);
      fetch_blocks(next_weight_scales, scales.weight, scales.weight.has_groups(), 1.0f, columns, next, depth);
    }
    const int chunks = k < 0 ? 0 : min(kChunks, (depth - k + kChunk - 1) / kChunk);
    // A small tile needs several chunks in flight to cover the latency of shared memory.
    constexpr int kUnrolled = kDown * kAcross <= 4 ? 4 : 1;
#pragma unroll kUnrolled
    for (int chunk = 0; chunk < chunks; ++chunk) {
      add_vector(2 * chunk);
      add_vector(2 * chunk + 1);
      const int end = k + (chunk + 1) * kChunk;
      if (kSpans && ((end & product.span_mask) == 0 || end >= depth)) end_span(chunk);
    }
    if (next >= depth) break;
    __syncthreads();
    next_x.store(x);
    next_weights.store(weights);
    if constexpr (kSpans) {
      next_zeros.store(zeros);
      next_x_scales.store(x_scales);
      next_weight_scales.store(weight_scales);
    }
    __syncthreads();
  }
  finish<Shape>(product, rows, columns,
                [&](int i, int j) { return kSpans ? totals[i][j] : static_cast<float>(sums[i][j]); });
}

}  // namespace truewarp::scaled_gemm::dp4a
