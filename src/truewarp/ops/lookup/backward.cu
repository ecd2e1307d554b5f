// A thread owns a pack of one row of the table, and sums its token's gradients in the order of their rows.
//
// A padding token may have most of the rows, which would take one thread milliseconds. So the sorted rows are
// cut into chunks, and a first kernel sums each chunk that belongs to a single token.
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

constexpr int kChunkRows = 64;

// Adds a share of `row(first)` ... `row(end - 1)` to `total`. They are fetched and summed in small groups,
// which hides their latency and loses fewer digits.
template <typename T, bool kWhole, typename RowAt>
__device__ __forceinline__ void add_rows(Floats& total, Share<1, kWhole> share, int64_t first, int64_t end,
                                         RowAt row) {
  constexpr int kGroup = 4;
  for (; first < end; first += kGroup) {
    Pack<T> packs[kGroup];
#pragma unroll
    for (int member = 0; member < kGroup; ++member)
      packs[member] = share.load(row(clamp(first + member, first, end - 1)))[0];
    Floats sum = {};
#pragma unroll
    for (int member = 0; member < kGroup; ++member) {
      const Floats values = widen(packs[member]);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sum[i] += first + member < end ? values[i] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) total[i] += sum[i];
  }
}

// The upstream gradient's rows, sorted by token.
template <typename T>
struct SortedRows {
  const int64_t* order;
  Rows<T> upstream;

  template <bool kWhole>
  __device__ void add_to(Floats& total, Share<1, kWhole> share, int64_t first, int64_t end) const {
    add_rows<T>(total, share, first, end, [&](int64_t place) { return upstream[order[place]]; });
  }
};

template <typename T>
struct SumChunk {
  SortedRows<T> sorted;
  Indices ids;
  RowArray<float, 1> chunk_sums;

  template <bool kWhole>
  __device__ void operator()(uint32_t chunk, Share<1, kWhole> share) const {
    const int64_t first = int64_t{chunk} * kChunkRows, end = first + kChunkRows;
    await_inputs();
    if (ids[first] != ids[end - 1]) return;
    Floats total = {};
    sorted.add_to(total, share, first, end);
    share.store(chunk_sums.row(chunk), {round_to<float>(total)});
  }
};

template <typename T>
struct SumToken {
  SortedRows<T> sorted;
  const int64_t* starts;
  RowArray<float, 1> chunk_sums;
  Rows<T> out;

  template <bool kWhole>
  __device__ void operator()(uint32_t token, Share<1, kWhole> share) const {
    await_inputs();
    const int64_t first = starts[token], end = starts[token + 1];
    const int64_t first_chunk = ceil_div(first, kChunkRows), end_chunk = end / kChunkRows;
    const bool has_chunks = first_chunk < end_chunk;
    Floats total = {};
    sorted.add_to(total, share, first, has_chunks ? first_chunk * kChunkRows : end);
    if (has_chunks) {
      sorted.add_to(total, share, end_chunk * kChunkRows, end);
      add_rows<float>(total, share, first_chunk, end_chunk,
                      [&](int64_t chunk) { return chunk_sums.row(chunk); });
    }
    share.store(out[token], {round_to<T>(total)});
  }
};

// `ids` are the sorted tokens. Token t's rows of `upstream` are `order[starts[t]:starts[t + 1]]`, and both of
// those are dense and int64. `chunk_sums` is dense fp32 scratch space, with a row for each whole chunk.
void embedding_backward(Tensor ids, Tensor order, Tensor starts, Tensor upstream, Tensor chunk_sums,
                        Tensor out) {
  switch_float(out, [&](auto element) {
    using T = decltype(element);
    const SortedRows<T> sorted{static_cast<const int64_t*>(order.data_ptr()), Rows<T>(upstream)};
    const RowArray<float, 1> sums(chunk_sums);
    const SumToken<T> tokens{sorted, static_cast<const int64_t*>(starts.data_ptr()), sums, Rows<T>(out)};
    const bool whole = in_whole_packs(sorted.upstream, sums, tokens.out);
    launch_each_share<1>(out, chunk_sums.size(0), out.size(1), whole,
                         SumChunk<T>{sorted, Indices(ids), sums});
    launch_each_share<1>(out, out.size(0), out.size(1), whole, tokens);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(embedding_backward, embedding_backward);

}  // namespace truewarp
