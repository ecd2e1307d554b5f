#include "../normalization/add.cuh"
#include "rows.cuh"

namespace truewarp::quantization {
namespace {

static_assert(kHeldPacks == kRunPacks);

constexpr int kHalfWarp = kWarpSize / 2;

// Joins a team's sums of squares in the order of `rms_norm`. There, member m has packs m and m + size. So two
// neighbours have the `even` and `odd` packs of two runs, which are one thread's here, or those of two lanes
// half a warp apart.
template <int kRuns>
__device__ __forceinline__ float join_as_the_norm_does(float even, float odd) {
  // The lanes that do the work of one of its warps.
  constexpr int kLanes = kWarpSize / kRuns;
  const auto over = [&](int lanes) {
    return warp_reduce(even, Sum{}, lanes) + warp_reduce(odd, Sum{}, lanes);
  };
  const int team = blockDim.x, parts = team / kLanes;
  if (parts == 0) return over(kGroupLanes);
  const float sum = over(kLanes);
  if (parts == 1) return sum;
  if (team == kWarpSize) return sum + __shfl_xor_sync(kWholeWarp, sum, kHalfWarp);
  __shared__ float of_part[kMaxThreads / kWarpSize];
  if (threadIdx.x % kLanes == 0) of_part[threadIdx.x / kLanes] = sum;
  __syncthreads();
  return warp_reduce(of_part[threadIdx.x & (parts - 1)], Sum{}, parts);
}

// The rows of `rms_norm`, or with a residual those of `add_rms_norm`.
template <typename T>
struct Normalized {
  Norm norm;
  Rows<T> x, residual, total;
  Row<T> weight;

  template <int kRuns>
  __device__ auto open(Place<kRuns, true>& place) const {
    if constexpr (kRuns == 1) {
      const uint32_t warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
      place.first = lane / kHalfWarp * (blockDim.x / 2) + warp * kHalfWarp + lane % kHalfWarp;
      if (place.row == 0) prefetch_sector(weight.data + place.column(0));
      place.locate(residual[place.row]);
      place.locate(total[place.row]);
    }
    const Row<T> row = x[place.row];
    place.locate(row);
    return [this, row](const Place<kRuns, true>& place, Run<T>(&runs)[kRuns]) {
      Run<T> weights[kRuns];
      place.load(row, runs);
      // Two runs of all three would take too many registers.
      if (kRuns == 1) place.load(weight, weights);
      if (residual) add_residual(place, runs);
      if (kRuns > 1) place.load(weight, weights);
      normalize(place, runs, weights);
    };
  }

  template <int kRuns>
  __device__ void add_residual(const Place<kRuns, true>& place, Run<T> (&runs)[kRuns]) const {
    Run<T> others[kRuns];
    place.load(residual[place.row], others);
    scheduling_fence();
    T* sums = total[place.row].data;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      runs[run] = add(runs[run], others[run]);
#pragma unroll
      for (int i = 0; i < kRunPacks; ++i)
        store_whole(sums + place.column(run) + i * kPackSize, runs[run][i], place.stores(run));
    }
  }

  template <int kRuns>
  __device__ void normalize(const Place<kRuns, true>& place, Run<T> (&runs)[kRuns],
                            const Run<T> (&weights)[kRuns]) const {
    float squares[kRunPacks] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < kRunPacks; ++i) {
        const float sum = sum_of_squares(runs[run][i]);
        squares[i] += place.is_inside(run) ? sum : 0.0f;
      }
    }
    const float scale = norm.scale(join_as_the_norm_does<kRuns>(squares[0], squares[1]));
#pragma unroll
    for (int run = 0; run < kRuns; ++run) runs[run] = norm.scaled(runs[run], scale, weights[run]);
  }
};

template <typename T>
void launch_norm(Tensor x, const Normalized<T>& source, const Target& target) {
  const int team = norm_team_size(target.width);
  if (is_small(target) && team >= kWarpSize) return launch_teams<1, T>(x, source, target, team);
  // A team that is too large for its row has the same sum: the butterfly's first steps add zeros, and then
  // what one member would have.
  launch_teams<kHeldPacks, T>(x, source, target, std::max(team / kHeldPacks, kGroupLanes));
}

// Returns whether it took the call.
bool try_rms_norm_quantize(Tensor x, MaybeTensor residual, Tensor weight, double eps, double weight_offset,
                           TW_TARGET_PARAMETERS, MaybeTensor total) {
  const Target target(TW_TARGET_ARGUMENTS);
  bool taken = false;
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      const Rows<T> weights(weight);
      const Normalized<T> source{Norm(target.width, eps, weight_offset), Rows<T>(x), Rows<T>(residual),
                                 Rows<T>(total), weights.first()};
      taken = target.is_whole() && Norm::is_held(target.width) && in_whole_runs(source.x, weights) &&
              (!source.residual || in_whole_runs(source.residual, source.total));
      if (taken) launch_norm(x, source, target);
    }
  });
  return taken;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(try_rms_norm_quantize, try_rms_norm_quantize);

}  // namespace truewarp::quantization
