#include "../normalization/add.cuh"
#include "rows.cuh"

namespace truewarp::quantization {
namespace {

static_assert(kHeldPacks == kRunPacks);

// Joins a team's sums of squares in the order of `rms_norm`, whose team is twice as large: there, two
// neighbours have `even` and `odd`, so half a warp here is a warp there.
__device__ __forceinline__ float join_as_the_norm_does(float even, float odd) {
  constexpr int kHalfWarp = kWarpSize / 2;
  const int team = blockDim.x;
  const float sum = team < kHalfWarp
                        ? warp_reduce(even, Sum{}, kGroupLanes) + warp_reduce(odd, Sum{}, kGroupLanes)
                        : warp_reduce(even, Sum{}, kHalfWarp) + warp_reduce(odd, Sum{}, kHalfWarp);
  if (team <= kHalfWarp) return sum;
  if (team == kWarpSize) return sum + __shfl_xor_sync(kWholeWarp, sum, kHalfWarp);
  __shared__ float of_half_warp[kMaxThreads / kWarpSize];
  const int halves = team / kHalfWarp;
  if (threadIdx.x % kHalfWarp == 0) of_half_warp[threadIdx.x / kHalfWarp] = sum;
  __syncthreads();
  return warp_reduce(of_half_warp[threadIdx.x & (halves - 1)], Sum{}, halves);
}

// The rows of `rms_norm`, or with a residual those of `add_rms_norm`.
template <typename T>
struct Normalized {
  using Held = Place<kHeldPacks, true>;
  using Runs = Run<T>[kHeldPacks];

  Norm norm;
  Rows<T> x, residual, total;
  Row<T> weight;

  __device__ auto open(const Held& place) const {
    const Row<T> row = x[place.row];
    place.locate(row);
#pragma unroll
    for (int i = 0; i < kHeldPacks; ++i) {
      if (place.row == 0) prefetch_sector(weight.data + place.column(i));
    }
    return [this, row](const Held& place, Runs& runs) {
      place.load(row, runs);
      if (residual) add_residual(place, runs);
      normalize(place, runs);
    };
  }

  __device__ void add_residual(const Held& place, Runs& runs) const {
    Runs others;
    place.load(residual[place.row], others);
    scheduling_fence();
    T* sums = total[place.row].data;
#pragma unroll
    for (int run = 0; run < kHeldPacks; ++run) {
      runs[run] = add(runs[run], others[run]);
#pragma unroll
      for (int i = 0; i < kRunPacks; ++i)
        store_whole(sums + place.column(run) + i * kPackSize, runs[run][i], place.stores(run));
    }
  }

  __device__ void normalize(const Held& place, Runs& runs) const {
    Runs weights;
    place.load(weight, weights);
    float squares[kRunPacks] = {};
#pragma unroll
    for (int run = 0; run < kHeldPacks; ++run) {
#pragma unroll
      for (int i = 0; i < kRunPacks; ++i)
        squares[i] += place.is_inside(run) ? sum_of_squares(runs[run][i]) : 0.0f;
    }
    const float scale = norm.scale(join_as_the_norm_does(squares[0], squares[1]));
#pragma unroll
    for (int run = 0; run < kHeldPacks; ++run) runs[run] = norm.scaled(runs[run], scale, weights[run]);
  }
};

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
      // A team that is too large for its row has the same sum: the butterfly's first steps add zeros, and
      // then what one member would have.
      const int team = std::max(norm_team_size(target.width) / 2, kGroupLanes);
      if (taken) launch_teams<kHeldPacks, T>(x, source, target, team);
    }
  });
  return taken;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(try_rms_norm_quantize, try_rms_norm_quantize);

}  // namespace truewarp::quantization
