#include "places.cuh"
#include "truewarp/cuda/reduce.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

// Some of a token's choices. An absent one has a weight and a row of zeros, which leave a sum as it is.
template <typename T>
struct Terms {
  float weights[kChoicesAtOnce];
  Packs<T, 1> packs[kChoicesAtOnce];

  template <bool kWhole>
  __device__ Terms(const Places& places, const Row<float>& own_weights, int first, const RowArray<T, 1>& rows,
                   Share<1, kWhole> share) {
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) {
      packs[i] = places.has(i) ? share.load(rows.row(places[i])) : Packs<T, 1>{};
      weights[i] = places.has(i) ? own_weights[first + i] : 0.0f;
    }
  }
};

template <typename T>
struct Chosen {
  RowArray<T, 1> rows;
  uint32_t row_count;
  Rows<int32_t> places;
  Rows<float> weights;

  Chosen(Tensor rows, Tensor places, Tensor weights)
      : rows(rows), row_count(Layout(rows, 1).count()), places(places), weights(weights) {}
};

template <typename T>
struct CombineToken {
  Chosen<T> chosen;
  Rows<T> shared, out;

  template <bool kWhole>
  __device__ void operator()(uint32_t token, Share<1, kWhole> share) const {
    const Row<int32_t> own_places = chosen.places[token];
    const Row<float> own_weights = chosen.weights[token];
    const Row<T> extra = shared[token], target = out[token];
    await_inputs();
    const Packs<T, 1> extras = shared ? share.load(extra) : Packs<T, 1>{};
    Floats total = {};
    for (int first = 0; first < own_places.width; first += kChoicesAtOnce) {
      const Terms<T> terms(Places(own_places, first, chosen.row_count), own_weights, first, chosen.rows,
                           share);
      scheduling_fence();
#pragma unroll
      for (int choice = 0; choice < kChoicesAtOnce; ++choice) {
        const Floats values = widen(terms.packs[choice][0]);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) total[i] = fmaf(terms.weights[choice], values[i], total[i]);
      }
    }
    const Floats values = widen(extras[0]);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) total[i] += values[i];
    share.store(target, {round_to<T>(total)});
  }
};

void combine(Tensor rows, Tensor places, Tensor weights, MaybeTensor shared, Tensor out) {
  switch_float(rows, [&](auto element) {
    using T = decltype(element);
    const CombineToken<T> work{Chosen<T>(rows, places, weights), Rows<T>(shared), Rows<T>(out)};
    const bool whole =
        in_whole_packs(work.chosen.rows, work.out) && (!work.shared || in_whole_packs(work.shared));
    launch_each_share<1>(out, work.out.count(), work.out.width(), whole, work);
  });
}

template <typename T>
struct Differentiation {
  Chosen<T> chosen;
  Rows<T> upstream;
  uint8_t* taken;
  RowArray<T, 1> d_rows;
  Rows<float> d_weights;
};

// A block takes a token. A row's gradient is the token's times its weight, and a weight's is their dot
// product.
template <typename T, bool kWhole>
__global__ void __launch_bounds__(kTeamBlockThreads)
    differentiate_token(const __grid_constant__ Differentiation<T> job) {
  admit_next_kernel();
  const Row<int32_t> own_places = job.chosen.places[blockIdx.x];
  const Row<float> own_weights = job.chosen.weights[blockIdx.x], d_weights = job.d_weights[blockIdx.x];
  const Row<T> upstream = job.upstream[blockIdx.x];
  await_inputs();
  for (int first = 0; first < own_places.width; first += kChoicesAtOnce) {
    const Places places(own_places, first, job.chosen.row_count);
    float dots[kChoicesAtOnce] = {};
    Share<1, kWhole> share{static_cast<int>(threadIdx.x) * kPackSize, kTeamBlockThreads * kPackSize};
    for (; share.is_inside(upstream, 0); share = share.next()) {
      const Packs<T, 1> own = share.load(upstream);
      const Terms<T> terms(places, own_weights, first, job.chosen.rows, share);
      scheduling_fence();
      const Floats gradient = widen(own[0]);
#pragma unroll
      for (int choice = 0; choice < kChoicesAtOnce; ++choice) {
        Floats values = widen(terms.packs[choice][0]);
        float dot = 0.0f;
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) {
          dot = fmaf(gradient[i], values[i], dot);
          values[i] = gradient[i] * terms.weights[choice];
        }
        dots[choice] += dot;
        share.store(job.d_rows.row(places[choice]), {round_to<T>(values)}, places.has(choice));
      }
    }
#pragma unroll
    for (int choice = 0; choice < kChoicesAtOnce; ++choice) {
      const float dot = team_reduce(dots[choice], Sum{}, kTeamBlockThreads);
      if (threadIdx.x != 0 || first + choice >= own_places.width) continue;
      d_weights[first + choice] = places.has(choice) ? dot : 0.0f;
      if (places.has(choice)) job.taken[places[choice]] = 1;
    }
  }
}

// A warp takes a row. Usually every row is some token's, so this moves far less than zeroing all beforehand.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    zero_other_rows(const __grid_constant__ Differentiation<T> job) {
  admit_next_kernel();
  const uint32_t row = blockIdx.x * (kMaxThreads / kWarpSize) + threadIdx.x / kWarpSize;
  await_inputs();
  if (row >= job.chosen.row_count || job.taken[row]) return;
  const Row<T> target = job.d_rows.row(row);
  for (int64_t column = threadIdx.x % kWarpSize * kPackSize; column < target.width;
       column += kWarpSize * kPackSize)
    store(target, column, Pack<T>{});
}

// `taken` is dense scratch space, with a zero byte for each row.
void combine_backward(Tensor rows, Tensor places, Tensor weights, Tensor upstream, Tensor taken,
                      Tensor d_rows, Tensor d_weights) {
  switch_float(rows, [&](auto element) {
    using T = decltype(element);
    const Differentiation<T> job{Chosen<T>(rows, places, weights), Rows<T>(upstream),
                                 static_cast<uint8_t*>(taken.data_ptr()), RowArray<T, 1>(d_rows),
                                 Rows<float>(d_weights)};
    const bool whole = in_whole_packs(job.chosen.rows, job.upstream, job.d_rows);
    launch(whole ? differentiate_token<T, true> : differentiate_token<T, false>, rows, job.d_weights.count(),
           kTeamBlockThreads, job);
    launch(zero_other_rows<T>, rows, ceil_div(job.chosen.row_count, kMaxThreads / kWarpSize), kMaxThreads,
           job);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(combine, combine);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(combine_backward, combine_backward);

}  // namespace truewarp
