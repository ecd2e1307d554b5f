#include "gradient.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

template <typename In, typename Out>
struct Differentiate {
  Rows<In> logits;
  const RowTerms* terms;
  int first;
  Rows<Out> out;

  template <int kPacks, bool kWhole>
  __device__ void operator()(uint32_t row, Share<kPacks, kWhole> share) const {
    const Row<In> source = logits[row];
    await_inputs();
    const Packs<In, kPacks> packs = share.load(source);
    const RowTerms own = terms[row];
    const int token = static_cast<int>(own.token) - first - share.column;
    Packs<Out, kPacks> gradients;
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      Floats values = widen(packs[p]);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i)
        values[i] = logit_gradient(own, values[i], token - p * share.stride == i);
      gradients[p] = round_to<Out>(values);
    }
    share.store(out[row], gradients);
  }
};

template <typename In, typename Out>
void differentiate(Tensor logits, Tensor terms, int first, Tensor out) {
  const Differentiate<In, Out> work{Rows<In>(logits), terms_in(terms), first, Rows<Out>(out)};
  launch_each_share<2>(logits, work.out.count(), work.out.width(), in_whole_packs(work.logits, work.out),
                       work);
}

// The logits are fp32 or of the dtype of `out`. Their first column is that of token `first`.
void logit_gradients(Tensor logits, Tensor terms, int64_t first, Tensor out) {
  switch_float(out, [&](auto element) {
    using T = decltype(element);
    if (logits.dtype().bits == 32) return differentiate<float, T>(logits, terms, first, out);
    differentiate<T, T>(logits, terms, first, out);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(logit_gradients, logit_gradients);

}  // namespace truewarp
