// Hopper's weight-only product. The weights are decoded straight into wgmma's register operand, 64 rows to a
// warpgroup, and the rows of x are the instruction's width. A chunk is decoded while the one before is
// multiplied.
#pragma once

#include "../epilogue.cuh"
#include "../portable.cuh"
#include "inputs.cuh"

namespace truewarp::hopper {
TW_MULTIPLY_REGISTERS(16, 8, 9, 10, 11, 12, 13, 14)
TW_MULTIPLY_REGISTERS(32, 16, 17, 18, 19, 20, 21, 22)
}  // namespace truewarp::hopper

namespace truewarp::weight_only {

template <typename T>
struct HopperArguments {
  Problem<T> problem;
  Inputs x;
  // Of each row's share, while the kernel before still runs.
  int prefetch_bytes;
  int knob;
};

constexpr int most_warpgroups(int width) { return width <= 32 ? 3 : 2; }

template <typename T, typename Decoder, typename Ring, int kSums>
__device__ __forceinline__ void multiply_segment(WeightStream<Decoder>& weights, Ring& x, int steps,
                                                 float (&sums)[kSums]) {
#pragma unroll 1
  for (int index = 0; index < steps; ++index) {
    Step<Decoder> step = weights.next();
#pragma unroll
    for (int chunk = 0; chunk < kStepChunks; ++chunk) {
      uint32_t operands[4][4];
      step.decode(2 * chunk, operands[0], operands[1]);
      step.decode(2 * chunk + 1, operands[2], operands[3]);
      const uint64_t inputs = x.open(chunk);
#if defined(WO_MMA)
      if (index == 0 && chunk == 0)
        for (float& sum : sums) sum = 0;
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
#pragma unroll
        for (int row = 0; row < WO_MMA; row += 8) {
          uint32_t b[4];
          hopper::load_matrices(b, (static_cast<uint32_t>(inputs) & 0xFFFF) * 16 +
                                       hopper::swizzled(row + threadIdx.x % 8, 2 * i + threadIdx.x % 32 / 8));
          portable::multiply<T>(sums + row / 2, operands[i], b[0], b[1]);
          portable::multiply<T>(sums + row / 2, operands[i + 1], b[2], b[3]);
        }
      }
#elif !defined(WO_NOMATH)
      hopper::begin_products();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        hopper::multiply<T>(sums, operands[i],
                            hopper::advance_tile(inputs, i * hopper::kMmaDepth * sizeof(T)),
                            index > 0 || chunk > 0 || i > 0);
      }
      hopper::commit_products();
      hopper::await_products<1>();
#endif
      x.close(chunk);
    }
  }
  hopper::await_products<0>();
  hopper::pin(sums);
}

#ifndef WO_BOUNDS
#define WO_BOUNDS __launch_bounds__(most_warpgroups(kWidth) * hopper::kWarpgroupSize)
#endif

template <typename Decoder, typename T, int kWidth>
__global__ void WO_BOUNDS hopper_kernel(const __grid_constant__ HopperArguments<T> arguments) {
  extern __shared__ __align__(hopper::kTileAlignment) uint8_t tiles[];
  __shared__ InputBarriers barriers;
  constexpr int kChunks = stage_chunks(kWidth);
  const Problem<T>& problem = arguments.problem;
  if (threadIdx.x < kWarpSize) barriers.initialize();
  if (threadIdx.x == kWarpSize) hopper::prefetch_map(arguments.x.map);
  __syncthreads();

  if (problem.groups) await_inputs();
  Tile tile = problem.tile();
  tile.first_row = hopper::uniform(tile.first_row);
  if (tile.first_row >= hopper::uniform(tile.end_row)) return;
  WeightStream<Decoder> weights(problem, tile,
                                tiles + arguments.x.stages * kChunks * arguments.x.chunk_bytes);
  InputRing<kChunks> x(arguments.x, barriers, tiles, tile.first_row, weights.step(), weights.steps_left());
  if (arguments.prefetch_bytes) weights.prefetch(arguments.prefetch_bytes);
  await_inputs();
  if (arguments.knob == 0) admit_next_kernel();
  x.start();
  weights.start();

  float totals[kWidth / 2] = {};
  do {
    float sums[kWidth / 2];
    multiply_segment<T>(weights, x, min(problem.segments.steps, weights.steps_left()), sums);
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) totals[i] += sums[i];
  } while (weights.steps_left() > 0);
  if (arguments.knob == 1) admit_next_kernel();
  finish(problem, tile, reinterpret_cast<float*>(tiles), totals);
}

}  // namespace truewarp::weight_only
