// A thread merges one pack of a head. Each works out the head's weights itself, which costs less than
// sharing them would.
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

// Parts of a stack whose loads are in flight together.
constexpr int kBatch = 4;

// The parts so far, each weighted by e^(its log-sum-exp - `top`).
struct WeightedSum {
  float top, total = 0.0f;
  Floats values = {};

  template <typename T>
  __device__ void add(const Pack<T>& part, float lse) {
    // An empty part may hold NaN, which a weight of zero would not remove.
    const bool empty = lse == -INFINITY;
    const float weight = empty ? 0.0f : expf(lse - top);
    const Floats terms = widen(empty ? Pack<T>{} : part);
    total += weight;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[i] = fmaf(weight, terms[i], values[i]);
  }

  __device__ Floats mean() const {
    const float scale = total == 0.0f ? 0.0f : 1.0f / total;
    Floats scaled;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) scaled[i] = values[i] * scale;
    return scaled;
  }
};

// With `kPair`, there is one later part. The loops' registers would cost a pair much of its occupancy.
template <typename T, bool kPair>
struct Merge {
  // Row r of later part p is row p * `rows` + r of `later`.
  uint32_t rows, later_rows;
  Rows<T> first, later, out;
  Elements<float> first_lse, later_lses, lse;

  template <bool kWhole>
  __device__ void operator()(uint32_t row, Share<1, kWhole> share) const {
    const Row<T> source = first[row], target = out[row];
    await_inputs();
    const Pack<T> leading = share.load(source)[0];
    const float leading_lse = first_lse[row];
    WeightedSum sum{leading_lse};
    if constexpr (kPair) {
      const Pack<T> second = share.load(later[row])[0];
      const float second_lse = later_lses[row];
      scheduling_fence();
      sum.top = fmaxf(sum.top, second_lse);
      sum.add(leading, leading_lse);
      sum.add(second, second_lse);
    } else {
      sum.top = fmaxf(sum.top, largest_later_lse(row));
      sum.add(leading, leading_lse);
      add_later_parts(sum, row, share);
    }
    share.store(target, {round_to<T>(sum.mean())});
    if (lse && share.column == 0) lse[row] = sum.top + logf(sum.total);
  }

  // A batch that runs past the last part repeats its own first, so that no load needs a branch.
  __device__ uint32_t in_batch(uint64_t start, int index) const {
    const uint64_t at = start + uint64_t{rows} * index;
    return at < later_rows ? at : start;
  }

  __device__ float largest_later_lse(uint32_t row) const {
    float top = -INFINITY;
#pragma unroll 1
    for (uint64_t start = row; start < later_rows; start += uint64_t{rows} * 2 * kBatch) {
      float lses[2 * kBatch];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) lses[i] = later_lses[in_batch(start, i)];
#pragma unroll
      for (float each : lses) top = fmaxf(top, each);
    }
    return top;
  }

  template <bool kWhole>
  __device__ void add_later_parts(WeightedSum& sum, uint32_t row, Share<1, kWhole> share) const {
#pragma unroll 1
    for (uint64_t start = row; start < later_rows; start += uint64_t{rows} * kBatch) {
      Pack<T> parts[kBatch];
      float lses[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        parts[i] = share.load(later[in_batch(start, i)])[0];
        lses[i] = later_lses[in_batch(start, i)];
      }
      scheduling_fence();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i == 0 || in_batch(start, i) != start) sum.add(parts[i], lses[i]);
      }
    }
  }
};

void merge_attention(Tensor first, Tensor later, Tensor first_lse, Tensor later_lses, Tensor out,
                     MaybeTensor lse) {
  switch_float(first, [&](auto element) {
    switch_flag(later.size(0) == 1, [&](auto pair) {
      using T = decltype(element);
      const Rows<T> firsts(first), laters(later), outputs(out);
      const Merge<T, decltype(pair)::value> work{static_cast<uint32_t>(firsts.count()),
                                                 static_cast<uint32_t>(laters.count()),
                                                 firsts,
                                                 laters,
                                                 outputs,
                                                 Elements<float>(first_lse),
                                                 Elements<float>(later_lses),
                                                 Elements<float>(lse)};
      launch_each_share<1>(first, work.rows, firsts.width(), in_whole_packs(firsts, laters, outputs), work);
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(merge_attention, merge_attention);

}  // namespace truewarp
