// Turns a call into a launch of Hopper's weight-only kernel.
#pragma once

#include "../../gemm/hopper/launch.cuh"
#include "choose.h"
#include "kernel.cuh"

namespace truewarp::weight_only {

template <typename Decoder, typename T, int kWidth>
void launch_choice(const Call& call, const gemm::Matrix& x, const Choice& choice) {
  constexpr Width kShape(kWidth);
  const Plan& plan = choice.plan;
  const HopperArguments<T> arguments{
      {call, plan, kSumScale<Decoder>},
      {hopper::tensor_map(x.tensor, x.in_chunks(1, kWidth, kShape.stage_chunks)),
       kBoxed<Decoder, kWidth> ? BoxedWeights<Decoder>::map(call, plan) : CUtensorMap{},
       choice.input_stages}};
  launch(hopper_kernel<Decoder, T, kWidth>, call.x, arguments.problem.blocks(),
         (plan.warps() + kShape.loading_warps) * kWarpSize, arguments, choice.shared_bytes, plan.cluster);
}

// Any choice of widths gives the same bits. Returns false if the copies cannot address `x` or `values`.
template <template <typename> class Format, int... kWidths>
bool multiply_on_hopper(const Call& call) {
  const auto x = gemm::Matrix::of(call.x);
  const auto run = [&](auto element) {
    using T = decltype(element);
    using Decoder = Format<T>;
    if (!gemm::can_load(x, 1) || !Weights(call).rows_start_on(Decoder::kAlignment)) return false;
    if (kBoxed<Decoder, 16> && !BoxedWeights<Decoder>::can_map(call)) return false;
    const Work work{x->rows,
                    call.values.size(-2),
                    x->columns,
                    call.offsets.has_value() ? call.values.size(0) : 1,
                    WeightStream<Decoder>::kStageBytes,
                    kBoxed<Decoder, 16>,
                    multiprocessors(call.x)};
    const auto found = choose(work, {kWidths...});
    if (!found) return false;
    const Choice& choice = *found;
    ((choice.plan.tile_rows == kWidths ? launch_choice<Decoder, T, kWidths>(call, *x, choice) : void()), ...);
    return true;
  };
  return switch_16_bits(call.x, run);
}

}  // namespace truewarp::weight_only
