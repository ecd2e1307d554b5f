#include "places.cuh"
#include "sort.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

constexpr int kIdsAtOnce = 4;

template <typename T>
struct FewCopies {
  Choices choices;
  Divisor top_k;
  RowArray<T, 1> x, rows;
  Elements<int32_t> offsets, places;
};

// A copy's place is the number of copies that sort before it. With few, a block counts those for its own copy
// while the row loads, which spares a launch. An expert's offset is such a count too, and has a block as
// well.
template <typename T>
__global__ void __launch_bounds__(kTeamBlockThreads) permute_few(const __grid_constant__ FewCopies<T> job) {
  const Choices& choices = job.choices;
  const bool has_copy = blockIdx.x < choices.copies;
  const uint32_t copy = has_copy ? blockIdx.x : 0;
  const Row<T> source = job.x.row(copy / job.top_k);
  Share<2, false> share{threadIdx.x * kPackSize, kTeamBlockThreads * kPackSize};
  await_inputs();
  // No sooner, because the next is a persistent product, which would hold every multiprocessor while it
  // waited.
  admit_next_kernel();
  Packs<T, 2> packs = {};
  if (has_copy) load_packs(packs.packs, source, share.column, share.stride, 0.0f);

  const uint32_t id = has_copy ? choices[copy] : blockIdx.x - choices.copies;
  int place = 0;
  for (uint32_t first = threadIdx.x; first < choices.copies; first += kIdsAtOnce * kTeamBlockThreads) {
#pragma unroll
    for (int i = 0; i < kIdsAtOnce; ++i) {
      // Those past the end count as dropped, and so never come before.
      const uint32_t other = first + i * kTeamBlockThreads;
      place += choices[other] < id + (other < copy);
    }
  }
  place = team_reduce(place, Sum{}, kTeamBlockThreads);
  if (!has_copy) {
    if (threadIdx.x == 0) job.offsets[id] = place;
    return;
  }

  const bool kept = id < choices.experts;
  if (threadIdx.x == 0) job.places[copy] = kept ? place : -1;
  while (true) {
    share.store(job.rows.row(place), kept ? packs : Packs<T, 2>{});
    share = share.next();
    if (share.column >= source.width) return;
    packs = share.load(source);
  }
}

// Reads a token's row once for all its copies. It also zeroes those of the unowned rows that have their
// numbers.
template <typename T>
struct ScatterToken {
  RowArray<T, 1> x, rows;
  RowArray<int32_t, 1> places;
  const int32_t* kept_copies;

  template <bool kWhole>
  __device__ void operator()(uint32_t token, Share<1, kWhole> share) const {
    const Row<int32_t> own = places.row(token);
    const int top_k = own.width;
    await_inputs();
    const Packs<T, 1> packs = share.load(x.row(token));
    const int kept = *kept_copies;
    for (int first = 0; first < top_k; first += kChoicesAtOnce) {
      const Places batch(own, first, kept);
#pragma unroll
      for (int i = 0; i < kChoicesAtOnce; ++i) share.store(rows.row(batch[i]), packs, batch.has(i));
    }
    for (int row = max(kept, static_cast<int>(token) * top_k); row < (token + 1) * top_k; ++row)
      share.store(rows.row(row), Packs<T, 1>{});
  }
};

// `chunk_counts` is dense int32 scratch space, [chunks, experts]. Without it, the copies are taken to be few.
void permute(Tensor x, Tensor experts, MaybeTensor chunk_counts, Tensor rows, Tensor offsets, Tensor places) {
  const Choices choices(experts, offsets.size(0) - 1);
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const RowArray<T, 1> sources(x), targets(rows);
    if (!chunk_counts.has_value()) {
      const FewCopies<T> job{choices, Divisor(experts.size(1)),   sources,
                             targets, Elements<int32_t>(offsets), Elements<int32_t>(places)};
      return launch(permute_few<T>, x, choices.copies + choices.experts + 1, kTeamBlockThreads, job);
    }
    sort_by_expert(choices, chunk_counts.value(), offsets, places);
    const ScatterToken<T> work{sources, targets, RowArray<int32_t, 1>(places),
                               &Elements<int32_t>(offsets)[choices.experts]};
    launch_each_share<1>(x, x.size(0), x.size(1), in_whole_packs(sources, targets), work);
  });
}

struct Counting {
  Choices choices;
  Elements<unsigned long long> counts;
};

// Integer sums have no order, so atomics keep the promise. A block joins its own first, where they fit.
__global__ void __launch_bounds__(kSortThreads) add_counts(const __grid_constant__ Counting job) {
  __shared__ uint32_t own[kSortThreads];
  admit_next_kernel();
  own[threadIdx.x] = 0;
  __syncthreads();
  await_inputs();
  const uint32_t id = job.choices[blockIdx.x * kSortThreads + threadIdx.x];
  if (id < job.choices.experts) {
    if (id < kSortThreads) {
      atomicAdd(&own[id], 1u);
    } else {
      atomicAdd(&job.counts[id], 1ull);
    }
  }
  __syncthreads();
  if (const unsigned long long count = own[threadIdx.x]) atomicAdd(&job.counts[threadIdx.x], count);
}

void count_experts(Tensor experts, Tensor counts) {
  const Choices choices(experts, counts.size(0));
  launch(add_counts, counts, ceil_div(choices.copies, kSortThreads), kSortThreads,
         Counting{choices, Elements<unsigned long long>(counts)});
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(permute, permute);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(count_experts, count_experts);

}  // namespace truewarp
