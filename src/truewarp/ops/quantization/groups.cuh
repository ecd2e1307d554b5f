// From a thread's runs to their codes, by way of their groups' scales. Neighbouring lanes hold a group.
#pragma once

#include "target.cuh"

namespace truewarp::quantization {

// Where a thread's `kRuns` runs lie. The members of a team are a block's x, and take neighbouring runs.
template <int kRuns, bool kWhole>
struct Place {
  using Index = std::conditional_t<kWhole, uint32_t, int64_t>;
  uint32_t row;
  // Counted in runs.
  Index first, width;
  // Without it, the thread only keeps the others company: it stores nothing.
  bool wanted;

  __device__ Index index(int run) const { return first + run * blockDim.x; }
  __device__ bool is_inside(int run) const { return index(run) < width; }
  __device__ bool stores(int run) const { return wanted && is_inside(run); }
  // A whole run past the end reads the row's first in its place.
  __device__ Index column(int run) const { return (kWhole && !is_inside(run) ? 0 : index(run)) * kRunSize; }

  template <typename T>
  __device__ void load(const Row<T>& from, Run<T> (&runs)[kRuns]) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) runs[i] = load_run<kWhole>(from, column(i));
  }

  // Has the addresses worked out here, and not where they are first needed.
  template <typename T>
  __device__ void locate(const Row<T>& in) const {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) compute_now(in.data + column(i));
  }
};

// Gives each run's extent, on both sides only where the format has zero points.
template <typename T, int kRuns, bool kWhole>
__device__ __forceinline__ void measure(const Target& target, const Place<kRuns, kWhole>& place,
                                        const Run<T> (&runs)[kRuns], Extent<true> (&extents)[kRuns]) {
  if (target.has_zeros()) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) extents[i] = extent_of<true>(runs[i], place.is_inside(i));
  } else {
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      extents[i] = extent_of<false>(runs[i], place.is_inside(i)).template as<true>();
  }
}

// Works the address out whether or not it is `wanted`, so that no branch parts one run's scale from the
// next's.
template <typename T>
__device__ __forceinline__ void store_if(bool wanted, T* address, T value) {
  compute_now(address);
  if (wanted) *address = value;
}

// Finds the scale of each run's group of 2^`bits` runs by `rule`, and stores the parts of it that are named.
template <bool kWide, bool kNarrow, int kRuns, bool kWhole, typename Rule>
__device__ __forceinline__ void scale_groups(const Target& target, const Place<kRuns, kWhole>& place,
                                             const Extent<true> (&of_runs)[kRuns], int bits, Rule rule,
                                             Scale (&scales)[kRuns]) {
  constexpr bool kTwoSided = kWide && kNarrow;
  Extent<kTwoSided> extents[kRuns];
#pragma unroll
  for (int i = 0; i < kRuns; ++i) extents[i] = of_runs[i].template as<kTwoSided>();
#pragma unroll
  for (int level = 0; 1 << level < kGroupLanes; ++level) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (level < bits) extents[i].include_lane_at(1 << level);
    }
  }
  const Row<float> wide = kWide ? target.wide[place.row] : Row<float>{};
  const Row<int8_t> narrow = kNarrow ? target.narrow[place.row] : Row<int8_t>{};
  const bool leads = (threadIdx.x & ((1 << bits) - 1)) == 0;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    scales[i] = rule(extents[i]);
    const auto group = place.index(i) >> bits;
    if constexpr (kWide) store_if(leads && place.stores(i), &wide[group], scales[i].wide);
    if constexpr (kNarrow) store_if<int8_t>(leads && place.stores(i), &narrow[group], scales[i].narrow);
  }
}

// `of_row` is the row's scale, where it has one. The whole warp must take part.
template <typename T, int kRuns, bool kWhole>
__device__ __forceinline__ void quantize_runs(const Target& target, const Place<kRuns, kWhole>& place,
                                              const Run<T> (&runs)[kRuns],
                                              const Extent<true> (&extents)[kRuns], Scale of_row,
                                              const Row<uint8_t>& values) {
  if (target.given_wide) of_row = target.wide_rule(of_row);
  Scale scales[kRuns];
  if (target.group_bits < 0) {
#pragma unroll
    for (Scale& scale : scales) scale = of_row;
  } else if (target.format == Format::kNvfp4) {
    const auto rule = [&](Extent<false> extent) { return nvfp4_scale(extent[0], of_row); };
    scale_groups<false, true>(target, place, extents, 0, rule, scales);
  } else if (target.format == Format::kMxfp4) {
    const auto rule = [](Extent<false> extent) { return mxfp4_scale(extent[0]); };
    scale_groups<false, true>(target, place, extents, 1, rule, scales);
  } else if (target.has_zeros()) {
    scale_groups<true, true>(target, place, extents, target.group_bits, target.wide_rule, scales);
  } else {
    scale_groups<true, false>(target, place, extents, target.group_bits, target.wide_rule, scales);
  }
  switch_code(target.format, [&](auto code) {
    constexpr Code kCode = decltype(code)::value;
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      store_codes<kCode, kWhole>(values, place.index(i), encode<kCode>(runs[i], scales[i]), place.stores(i));
  });
}

}  // namespace truewarp::quantization
