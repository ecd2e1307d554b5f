// The weight-only product for any GPU from Ampere on, and for an x that Hopper's copy engine cannot read.
// It is not tuned: a block loads a step of x, and its warps multiply it with mma.sync.
#pragma once

#include "epilogue.cuh"
#include "stream.cuh"

namespace truewarp::weight_only {
namespace portable {

constexpr int kWarps = 4, kWidth = 32;
// In elements. The padding keeps the rows of x in different banks.
constexpr int kPitch = kStep + kPackSize, kInputBytes = kWidth * kPitch * 2;

template <typename T>
struct Arguments {
  Problem<T> problem;
  Rows<T> x;
};

template <typename T>
__device__ __forceinline__ void multiply(float* sums, const uint32_t (&weights)[4], uint32_t x0,
                                         uint32_t x1) {
#define TW_MMA(TYPE)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(x0), "r"(x1))
  if constexpr (std::is_same_v<T, __half>) {
    TW_MMA("f16");
  } else {
    TW_MMA("bf16");
  }
#undef TW_MMA
}

// Rows past the tile's end keep whatever they held, which reaches only sums that are never stored.
template <typename T>
__device__ __forceinline__ void load_step(const Rows<T>& x, const Tile& tile, int step, T* inputs) {
  const int column = threadIdx.x % kWarpSize * kPackSize;
  __syncthreads();
#pragma unroll 1
  for (int row = threadIdx.x / kWarpSize; row < tile.end_row - tile.first_row; row += kWarps) {
    *reinterpret_cast<Pack<T>*>(inputs + row * kPitch + column) =
        load(x[tile.first_row + row], step * kStep + column);
  }
  __syncthreads();
}

template <typename Decoder, typename T>
__global__ void __launch_bounds__(kWarps* kWarpSize) kernel(const __grid_constant__ Arguments<T> arguments) {
  extern __shared__ __align__(16) uint8_t shared[];
  const Problem<T>& problem = arguments.problem;
  await_inputs();
  admit_next_kernel();
  const Tile tile = problem.tile();
  if (tile.first_row >= tile.end_row) return;
  WeightStream<Decoder> weights(problem, tile, shared + kInputBytes);
  weights.start();

  T* inputs = reinterpret_cast<T*>(shared);
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t own = __cvta_generic_to_shared(inputs + lane % 8 * kPitch + lane / 8 * 8);
  float totals[kWidth / 2] = {};
  while (weights.steps_left() > 0) {
    float sums[kWidth / 2] = {};
#pragma unroll 1
    for (int left = min(problem.segments.steps, weights.steps_left()); left > 0; --left) {
      load_step(arguments.x, tile, weights.step(), inputs);
      Step<Decoder> step = weights.next();
#pragma unroll
      for (int group = 0; group < kStep / kGroup; ++group) {
        uint32_t first[4], second[4], x[4];
        step.decode(group, first, second);
#pragma unroll
        for (int row = 0; row < kWidth; row += 8) {
          asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                       : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                       : "r"(own + (row * kPitch + group * kGroup) * 2)
                       : "memory");
          multiply<T>(sums + row / 2, first, x[0], x[1]);
          multiply<T>(sums + row / 2, second, x[2], x[3]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) totals[i] += sums[i];
  }
  finish(problem, tile, reinterpret_cast<float*>(shared), totals);
}

}  // namespace portable

// Returns false if the rows of `values` do not start where the decoder needs them to.
template <template <typename> class Format>
bool multiply_portably(const Call& call) {
  using namespace portable;
  return switch_16_bits(call.x, [&](auto element) {
    using T = decltype(element);
    using Decoder = Format<T>;
    const Arguments<T> arguments{{call, kSumScale<Decoder>, kWidth, kWarps, false}, Rows<T>(call.x)};
    if (!arguments.problem.weights.rows_start_on(Decoder::kAlignment)) return false;
    static_assert(sums_bytes(kWarps, kWidth) <= kInputBytes);
    launch(kernel<Decoder, T>, call.x, arguments.problem.blocks(), kWarps * kWarpSize, arguments,
           kInputBytes + kWarps * WeightStream<Decoder>::kWarpBytes);
    return true;
  });
}

}  // namespace truewarp::weight_only
