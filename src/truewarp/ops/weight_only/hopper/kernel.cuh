// Hopper's weight-only product. The weights are decoded straight into a matrix instruction's registers, as
// its tall operand, and the rows of x are its width.
#pragma once

#include "../epilogue.cuh"
#include "../stream.cuh"
#include "boxes.cuh"
#include "multiplier.cuh"

namespace truewarp::weight_only {

template <typename T>
struct HopperArguments {
  Problem<T> problem;
  Inputs x;
};

constexpr int kReadyBarrier = 2;

template <typename Decoder, typename T, int kWidth>
__global__ void __launch_bounds__((Width(kWidth).most_warps + Width(kWidth).loading_warps) * kWarpSize, 1)
    hopper_kernel(const __grid_constant__ HopperArguments<T> arguments) {
  extern __shared__ __align__(hopper::kTileAlignment) uint8_t tiles[];
  __shared__ InputBarriers barriers;
  constexpr Width kShape(kWidth);
  const Problem<T>& problem = arguments.problem;
  const Plan& plan = problem.plan;
  const int warp = hopper::uniform(threadIdx.x / kWarpSize), ready_threads = (plan.warps() + 1) * kWarpSize;
  uint8_t* weight_rings = tiles + plan.crews * arguments.x.stages * kShape.stage_bytes;
  if (problem.groups) await_inputs();
  const Tile tile = problem.tile();
  if (hopper::uniform(tile.first_row >= tile.end_row)) return;

  if (warp >= plan.warps()) {
    if constexpr (kShape.loading_warps > 1) hopper::shrink_registers<40>();
    if (warp > plan.warps()) return;
    if (hopper::elected()) {
      if constexpr (kBoxed<Decoder, kWidth>) hopper::prefetch_map(arguments.x.weights);
      hopper::prefetch_map(arguments.x.map);
      barriers.initialize(plan.crews * arguments.x.stages, plan.members);
    }
    __syncwarp();
    hopper::signal_threads(kReadyBarrier, ready_threads);
    await_inputs();
    admit_next_kernel();
    const Tile same{hopper::uniform(tile.expert), hopper::uniform(tile.first_row), 0,
                    hopper::uniform(tile.first_column)};
    if (!hopper::elected()) return;
    constexpr int kBoxBytes = kBoxed<Decoder, kWidth> ? kWarpRows * kRowPitch<Decoder> : 0;
    load_inputs<kWidth>(problem, arguments.x, same.first_row, barriers, hopper::shared_address(tiles),
                        plan.members * kBoxBytes, [&](int slot, int step) {
                          if constexpr (kBoxBytes > 0)
                            BoxedWeights<Decoder>::load(problem, arguments.x.weights, same, weight_rings,
                                                        slot, step, barriers.full[slot]);
                        });
  } else {
    if constexpr (kShape.loading_warps > 1) hopper::grow_registers<232>();
    const Share share = problem.share(warp);
    std::conditional_t<kBoxed<Decoder, kWidth>, BoxedWeights<Decoder>, WeightStream<Decoder>> weights(
        problem, tile, share, weight_rings);
    weights.prefetch(share);
    await_inputs();
    admit_next_kernel();
    weights.start();
    hopper::sync_threads(kReadyBarrier, ready_threads);

    Multiplier<T, kWidth> multiplier(barriers, hopper::shared_address(tiles),
                                     {share.crew, arguments.x.stages});
    float totals[kWidth / 2] = {};
    for (int left = share.end_step - share.first_step; left > 0; left -= problem.segments.steps) {
      float sums[kWidth / 2];
      multiplier.segment(weights, min(left, problem.segments.steps), sums);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) totals[i] += sums[i];
    }
    finish(problem, tile, share, reinterpret_cast<float*>(tiles), totals);
  }
}

}  // namespace truewarp::weight_only
