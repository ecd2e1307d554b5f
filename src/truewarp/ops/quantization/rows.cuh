// Quantises the rows that a source produces, in whole runs of 16-bit elements. A team of threads takes a row,
// or a piece of one if no scale spans it, and holds it in registers from the load to the store.
//
// `source.open(place)` works out addresses before `await_inputs`, and may move groups of lanes within the
// row. It returns a function `(place, runs)` that fills the thread's runs, and which every thread of the
// block calls.
#pragma once

#include "groups.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp::quantization {

// The most runs that a team holds. Two to a thread share its fixed costs, and one ends a small call sooner.
constexpr int kHeldRuns = 1024;

template <typename Source>
struct Job {
  uint32_t rows, row_runs;
  Source source;
  Target target;
};

template <bool kTwoSided, int kRuns>
__device__ __forceinline__ Scale scale_row(const Target& target, const Place<kRuns, true>& place,
                                           const Extent<true> (&of_runs)[kRuns]) {
  Extent<kTwoSided> extent;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) extent.include(of_runs[i].template as<kTwoSided>());
  extent.include_team(blockDim.x);
  return target.scale_block(extent, place.row, 0, place.wanted && threadIdx.x == 0);
}

template <int kRuns, typename T, typename Source>
__global__ void __launch_bounds__(kHeldRuns / kRuns, kRuns)
    quantize_rows(const __grid_constant__ Job<Source> job) {
  admit_next_kernel();
  const Target& target = job.target;
  const uint32_t row = blockIdx.x * blockDim.y + threadIdx.y;
  Place<kRuns, true> place{row < job.rows ? row : 0, blockIdx.y * kRuns * blockDim.x + threadIdx.x,
                           job.row_runs, row < job.rows};
  const auto produce = job.source.open(place);
  const Row<uint8_t> values = target.values[place.row];
  compute_now(values.data);
  if constexpr (kRuns == 1) {
    compute_now(target.wide[place.row].data);
    compute_now(target.narrow[place.row].data);
    scheduling_fence();
  }
  await_inputs();
  if (target.has_counts) {
    place.wanted &= target.is_in_use(place.row);
    if (!__syncthreads_or(place.wanted)) return;
  }
  Scale scale = target.given(place.row);
  Run<T> runs[kRuns];
  produce(place, runs);
  if (target.hadamard) rotate(runs);
  Extent<true> extents[kRuns];
  measure(target, place, runs, extents);
  if (target.scales_rows)
    scale = target.has_zeros() ? scale_row<true>(target, place, extents)
                               : scale_row<false>(target, place, extents);
  quantize_runs(target, place, runs, extents, scale, values);
}

inline bool is_small(const Target& target) {
  return target.values.count() * (target.width / kRunSize) <= kSmallGridThreads;
}

// The size of a team for `threads`: a power of two of lanes, or whole warps.
inline int team_for(int64_t threads) {
  if (threads > kWarpSize) return ceil_div(threads, kWarpSize) * kWarpSize;
  return std::max(power_of_two_for(threads, kWarpSize), kGroupLanes);
}

// Teams within a warp share a block, and a larger one has its own.
inline dim3 block_for(int team) { return dim3(team, team <= kWarpSize ? kTeamBlockThreads / team : 1); }

template <int kRuns, typename T, typename Source>
void launch_teams(Tensor x, const Source& source, const Target& target, int team) {
  const uint32_t rows = target.values.count(), runs = target.width / kRunSize;
  const dim3 block = block_for(team), grid(ceil_div(rows, block.y), ceil_div(runs, kRuns * team));
  launch(quantize_rows<kRuns, T, Source>, x, grid, block, Job<Source>{rows, runs, source, target});
}

// For a source in whole runs whose bits do not depend on the team. Returns whether the target suits.
template <typename T, typename Source>
bool launch_rows(Tensor x, const Source& source, const Target& target) {
  constexpr int kMostPieces = 65535;
  const int64_t runs = target.width / kRunSize;
  if (!target.is_whole() || runs > (target.scales_rows ? kHeldRuns : kMostPieces * kTeamBlockThreads))
    return false;
  switch_flag(is_small(target), [&](auto small) {
    constexpr int kRuns = decltype(small)::value ? 1 : 2;
    const int64_t threads = ceil_div(runs, kRuns);
    const int64_t pieces = target.scales_rows ? 1 : ceil_div(threads, kTeamBlockThreads);
    launch_teams<kRuns, T>(x, source, target, team_for(ceil_div(threads, pieces)));
  });
  return true;
}

}  // namespace truewarp::quantization
