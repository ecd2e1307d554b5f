// A thread owns a pack of one row of the table, and sums its token's gradients in the order of their rows.
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

// A frequent token's rows are fetched this many at a time, and summed apart, which also loses fewer digits.
constexpr int kRowsInFlight = 8;

template <typename T>
struct SumTokenRows {
  const int64_t *order, *starts;
  Rows<T> upstream, out;

  template <bool kWhole>
  __device__ void operator()(uint32_t token, Share<1, kWhole> share) const {
    await_inputs();
    const int64_t end = starts[token + 1];
    Floats total = {};
    for (int64_t first = starts[token]; first < end; first += kRowsInFlight) {
      Pack<T> packs[kRowsInFlight];
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row)
        packs[row] = share.load(upstream[order[clamp(first + row, first, end - 1)]])[0];
      Floats sum = {};
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        const Floats values = widen(packs[row]);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) sum[i] += first + row < end ? values[i] : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) total[i] += sum[i];
    }
    share.store(out[token], {round_to<T>(total)});
  }
};

// Token t's rows of `upstream` are `order[starts[t]:starts[t + 1]]`. Both are dense and int64.
void embedding_backward(Tensor order, Tensor starts, Tensor upstream, Tensor out) {
  switch_float(out, [&](auto element) {
    using T = decltype(element);
    const SumTokenRows<T> work{static_cast<const int64_t*>(order.data_ptr()),
                               static_cast<const int64_t*>(starts.data_ptr()), Rows<T>(upstream),
                               Rows<T>(out)};
    launch_each_share<1>(out, work.out.count(), work.out.width(), in_whole_packs(work.upstream, work.out),
                         work);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(embedding_backward, embedding_backward);

}  // namespace truewarp
