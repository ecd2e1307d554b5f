// One launch has two kinds of block, each for a stretch of the channels.
//
// An opening takes a request's first `kPast` tokens, which are all that read its state, and writes the new
// state. So one thread reads and writes each part of a state, and nothing races. Decode is only openings.
//
// A tile takes a run of the packed tokens without regard to requests, so its loads wait for no offset. The
// offsets decide only which of its results it stores.
#include "filter.cuh"
#include "truewarp/cuda/launch.cuh"
#include "truewarp/cuda/reduce.cuh"

namespace truewarp {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kTileTokens = 8;

struct Span {
  int start, end;

  __device__ bool holds(int token) const { return start <= token && token < end; }
};

// Offsets and slots are on the device, and not to be trusted.
struct Requests {
  int count, tokens;
  Indices offsets, slots;
  // Without states there are no slots, and every request is served.
  bool has_states;
  uint64_t slot_count;

  __device__ int start(int request) const {
    return clamp(static_cast<int64_t>(StoredIndex(offsets, request).load().value()), 0, tokens);
  }
  __device__ Span span(int request) const { return {start(request), start(request + 1)}; }
  __device__ uint64_t slot(int request) const {
    return has_states ? StoredIndex(slots, request).load().value() : 0;
  }
  __device__ bool is_served(uint64_t slot) const { return !has_states || slot < slot_count; }

  // Returns the request that holds `token`, if any does. There must be a request.
  __device__ int find(int token) const {
    // This is right in decode and for a lone prompt, which spares them the search.
    const int guess = min(token, count - 1);
    if (span(guess).holds(token)) return guess;
    int low = 0;
    for (int high = count - 1; low < high;) {
      const int middle = high - (high - low) / 2;
      start(middle) <= token ? low = middle : high = middle - 1;
    }
    return low;
  }
};

template <typename T>
struct Job {
  Divisor stretches;
  Requests requests;
  Weights<T> weights;
  RowArray<T, 1> x, out;
  RowArray<T, 2> states;
};

template <typename T, bool kWhole>
__device__ __forceinline__ void open_request(const Job<T>& job, Share<1, kWhole> share, int request) {
  const Span span = job.requests.span(request);
  const uint64_t slot = job.requests.slot(request);
  const Filter<T> filter(job.weights, share, job.x.width());
  const int length = span.end - span.start, first_tap = job.weights.first_tap();
  if (length <= 0) return;
  const bool served = job.requests.is_served(slot), carries = served && job.requests.has_states;
  // The state's last row is input kPast - 1, and the request's tokens follow it.
  const auto load_input = [&](int64_t index) {
    const bool exists = index < kPast ? carries && index >= first_tap : index - kPast < length;
    const Row<T> row = index < kPast ? job.states.row(static_cast<int64_t>(slot), index - first_tap)
                                     : job.x.row(span.start + index - kPast);
    return exists ? share.load(row)[0] : Pack<T>{};
  };
  Pack<T> inputs[2 * kPast], latest[kPast];
#pragma unroll
  for (int i = 0; i < 2 * kPast; ++i) inputs[i] = load_input(i);
#pragma unroll
  for (int i = 0; i < kPast; ++i) latest[i] = load_input(int64_t{length} + i);
#pragma unroll
  for (int i = 0; i < kPast; ++i) {
    share.store(job.states.row(static_cast<int64_t>(slot), i - first_tap), {latest[i]},
                carries && i >= first_tap);
  }
  filter.slide(inputs, [&](int token, const Pack<T>& output) {
    share.store(job.out.row(int64_t{span.start} + token), {served ? output : Pack<T>{}}, token < length);
  });
}

// Two bits for each token of a tile. One with neither is an opening's, or lies past the end.
constexpr uint32_t kStored = 1, kFiltered = 2;

// A lane looks up each token. The whole warp must take part.
__device__ __forceinline__ uint32_t classify(const Requests& requests, int64_t first) {
  const int own = threadIdx.x % kTileTokens;
  uint32_t bits = first + own < requests.tokens ? kStored : 0;
  if (bits && requests.count > 0) {
    const int token = first + own, request = requests.find(token);
    if (const Span span = requests.span(request); span.holds(token))
      bits = token - span.start < kPast                   ? 0
             : requests.is_served(requests.slot(request)) ? kStored | kFiltered
                                                          : kStored;
  }
  return warp_reduce(bits << 2 * own, Sum{}, kTileTokens);
}

template <typename T, bool kWhole>
__device__ __forceinline__ void filter_tile(const Job<T>& job, Share<1, kWhole> share, int64_t first) {
  Pack<T> inputs[kPast + kTileTokens];
#pragma unroll
  for (int i = 0; i < kPast + kTileTokens; ++i)
    inputs[i] =
        share.load(job.x.row(static_cast<uint32_t>(clamp(first + i - kPast, 0, job.requests.tokens - 1))))[0];
  const Filter<T> filter(job.weights, share, job.x.width());
  const uint32_t kinds = classify(job.requests, first);
  if (!kinds) return;
  filter.slide(inputs, [&](int token, const Pack<T>& output) {
    const uint32_t bits = kinds >> 2 * token;
    share.store(job.out.row(first + token), {bits & kFiltered ? output : Pack<T>{}}, bits & kStored);
  });
}

// Left to itself, the compiler takes so many registers that too few loads are in flight.
template <typename T, bool kWhole>
constexpr int kResidentBlocks = kWhole && sizeof(T) == 2 ? 5 : 2;

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kBlockThreads, (kResidentBlocks<T, kWhole>))
    convolve(const __grid_constant__ Job<T> job) {
  admit_next_kernel();
  const typename Share<1, kWhole>::Column stretch = blockIdx.x % job.stretches;
  const Share<1, kWhole> share{(stretch * kBlockThreads + static_cast<int>(threadIdx.x)) * kPackSize, 0};
  // Tiles come first, so that in decode their few blocks are not left to run alone at the end.
  const int64_t item = blockIdx.x / job.stretches, tiles = ceil_div(job.requests.tokens, kTileTokens);
  await_inputs();
  item < tiles ? filter_tile(job, share, item * kTileTokens) : open_request(job, share, item - tiles);
}

void run(Tensor x, Tensor weight, MaybeTensor bias, Tensor cu_seqlens, MaybeTensor slots, Tensor out,
         MaybeTensor states) {
  const int64_t tokens = x.size(0), count = cu_seqlens.size(0) - 1;
  const int64_t stretches = ceil_div(x.size(1), kBlockThreads * kPackSize);
  if (tokens == 0) return;
  if ((tokens + count) * stretches > INT32_MAX)
    TVM_FFI_THROW(ValueError) << "x has too many tokens for one launch: " << tokens;
  const Requests requests{
      static_cast<int>(count), static_cast<int>(tokens),
      Indices(cu_seqlens),     slots.has_value() ? Indices(slots.value()) : Indices(),
      states.has_value(),      static_cast<uint64_t>(states.has_value() ? states.value().size(0) : 0)};
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Job<T> job{Divisor(stretches),       requests,
                     Weights<T>(weight, bias), RowArray<T, 1>(x),
                     RowArray<T, 1>(out),      RowArray<T, 2>(states)};
    const bool whole = in_whole_packs(job.x, job.out) && (!job.states || in_whole_packs(job.states)) &&
                       (!job.weights.bias || in_whole_packs(job.weights.bias));
    launch(whole ? convolve<T, true> : convolve<T, false>, x,
           (ceil_div(tokens, kTileTokens) + count) * stretches, kBlockThreads, job);
  });
}

void causal_conv1d(Tensor x, Tensor weight, MaybeTensor bias, Tensor cu_seqlens, Tensor slots, Tensor out,
                   Tensor states) {
  run(x, weight, bias, cu_seqlens, slots, out, states);
}

void causal_conv1d_from_zeros(Tensor x, Tensor weight, MaybeTensor bias, Tensor cu_seqlens, Tensor out) {
  run(x, weight, bias, cu_seqlens, {}, out, {});
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(causal_conv1d, causal_conv1d);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(causal_conv1d_from_zeros, causal_conv1d_from_zeros);

}  // namespace truewarp
