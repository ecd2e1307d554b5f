// Chooses a schedule for Hopper's weight-only kernel, and launches it. No choice here changes a bit.
#pragma once

#include <cstdlib>

#include "../../gemm/hopper/launch.cuh"
#include "kernel.cuh"

namespace truewarp::weight_only {

inline int knob(const char* name, int usual) {
  const char* value = getenv(name);
  return value && *value ? atoi(value) : usual;
}

// The rows of x that most tiles will have. Experts' shares vary, so theirs get room to spare.
inline int64_t usual_rows(const Call& call) {
  if (!call.offsets.has_value()) return call.rows();
  return std::min(call.rows(), ceil_div(3 * call.rows(), 2 * call.values.size(0)));
}

template <typename Decoder, typename T, int kWidth>
bool launch_width(const Call& call, const gemm::Matrix& x) {
  const int tile_rows = std::min<int64_t>(kWidth, ceil_div(call.rows(), 8) * 8);
  const std::array<hopper::Extent, 4> extents{
      {{x.columns, 1, kChunk}, {x.rows, x.stride, static_cast<uint32_t>(tile_rows)}, {1, 0, 1}, {1, 0, 1}}};
  if (!hopper::can_map(x.tensor, extents) || !Weights(call).rows_start_on(Decoder::kAlignment)) return false;

  const int processors = multiprocessors(call.x);
  const int64_t tiles = Problem<T>(call, 1, tile_rows, 8, false).blocks();
  const int warps = 4 * knob("WO_WG", tiles * Segments(x.columns).count < processors ? 1 : 2);
  const bool splits = knob("WO_SPLIT", tiles < (kWidth <= 32 ? 2 * processors : processors / 2));
  const int chunk_bytes = tile_rows * hopper::kSwizzleBytes, stages = knob("WO_XS", kWidth <= 32 ? 3 : 6);
  const HopperArguments<T> arguments{{call, kSumScale<Decoder>, tile_rows, warps, splits},
                                     {hopper::tensor_map(x.tensor, extents), chunk_bytes, stages},
                                     knob("WO_PF", kWidth <= 32 ? 256 : 0),
                                     knob("WO_ADMIT", 0)};
  const int rings = stages * stage_chunks(kWidth) * chunk_bytes + warps * WeightStream<Decoder>::kWarpBytes;
  launch(hopper_kernel<Decoder, T, kWidth>, call.x, arguments.problem.blocks(), warps * kWarpSize, arguments,
         std::max({rings, sums_bytes(warps, kWidth), knob("WO_SMEM", 0) * 1024}), arguments.problem.split);
  return true;
}

// Uses the first of the widths that holds the rows, or the last. Returns false if the copies cannot address
// `x` or `values`.
template <template <typename> class Format, int kWidth, int... kWider>
bool multiply_on_hopper(const Call& call) {
  if constexpr (sizeof...(kWider) > 0) {
    if (knob("WO_WIDTH", usual_rows(call)) > kWidth) return multiply_on_hopper<Format, kWider...>(call);
  }
  const auto x = gemm::Matrix::of(call.x);
#ifdef WO_BF16
  return x && launch_width<Format<__nv_bfloat16>, __nv_bfloat16, kWidth>(call, *x);
#else
  return x && switch_16_bits(call.x, [&](auto element) {
           using T = decltype(element);
           return launch_width<Format<T>, T, kWidth>(call, *x);
         });
#endif
}

}  // namespace truewarp::weight_only
