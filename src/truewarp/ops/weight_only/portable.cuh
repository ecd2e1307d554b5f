// The weight-only product for any GPU from Ampere on, and for an x that Hopper's copy engine cannot read.
// It is not tuned: a block loads a step of x, and its warps multiply it with mma.sync.
#pragma once

#include "epilogue.cuh"
#include "mma.cuh"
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
  const Share share = problem.share(threadIdx.x / kWarpSize);
  WeightStream<Decoder> weights(problem, tile, share, shared + kInputBytes);
  weights.start();

  T* inputs = reinterpret_cast<T*>(shared);
  const uint32_t own = __cvta_generic_to_shared(inputs + lane() % 8 * kPitch + lane() / 8 * 8);
  float totals[kWidth / 2] = {};
  for (int step = 0; step < share.end_step;) {
    float sums[kWidth / 2] = {};
#pragma unroll 1
    for (const int end = min(step + problem.segments.steps, share.end_step); step < end; ++step) {
      load_step(arguments.x, tile, step, inputs);
      Step<Decoder> rows = weights.next();
#pragma unroll
      for (int group = 0; group < kStep / kGroup; ++group)
        multiply_group<T>(rows, group, own + group * kGroup * sizeof(T), 8 * kPitch * sizeof(T), sums);
    }
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) totals[i] += sums[i];
  }
  finish(problem, tile, share, reinterpret_cast<float*>(shared), totals);
}

}  // namespace portable

// Returns false if the rows of `values` do not start where the decoder needs them to.
template <template <typename> class Format>
bool multiply_portably(const Call& call) {
  using namespace portable;
  return switch_16_bits(call.x, [&](auto element) {
    using T = decltype(element);
    using Decoder = Format<T>;
    const Plan plan(Segments(call.x.size(-1)), kWidth, kWarps, 1, 1);
    const Arguments<T> arguments{{call, plan, kSumScale<Decoder>}, Rows<T>(call.x)};
    if (!arguments.problem.weights.rows_start_on(Decoder::kAlignment)) return false;
    const int ring_bytes = kWarps * kStreamStages * WeightStream<Decoder>::kStageBytes;
    launch(kernel<Decoder, T>, call.x, arguments.problem.blocks(), kWarps * kWarpSize, arguments,
           std::max(kInputBytes + ring_bytes, plan.sums_bytes(kWidth)));
    return true;
  });
}

}  // namespace truewarp::weight_only
