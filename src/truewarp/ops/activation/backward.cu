#include "activate.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

struct Tangent {
  float value, slope;
};

template <Kind kKind, typename T>
__device__ __forceinline__ Tangent tangent_at(float x) {
  if constexpr (kKind == Kind::kGelu) {
    const float cdf = normal_cdf<T>(x), density = 0.3989422804014327f * expf(-0.5f * x * x);
    return {x * cdf, fmaf(x, density, cdf)};
  } else {
    // The sigmoid's slope is the product of its values at |y| and -|y|. As 1 - sigmoid, one would cancel.
    const float y = sigmoid_argument<kKind>(x);
    const float tail = sizeof(T) == 2 ? fast_exp2(fabsf(y) * -kLog2E) : expf(-fabsf(y));
    const float high = sizeof(T) == 2 ? fast_reciprocal(1.0f + tail) : 1.0f / (1.0f + tail);
    const float low = tail * high, sigmoid = y < 0.0f ? low : high;
    return {x * sigmoid, fmaf(x * (high * low), sigmoid_argument_slope<kKind>(x), sigmoid)};
  }
}

template <Kind kKind, typename T>
struct Differentiate {
  Rows<T> x, upstream, out;

  template <bool kWhole>
  __device__ void operator()(uint32_t row, Share<1, kWhole> share) const {
    await_inputs();
    const Floats values = widen(share.load(x[row])[0]);
    Floats gradients = widen(share.load(upstream[row])[0]);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) gradients[i] *= tangent_at<kKind, T>(values[i]).slope;
    share.store(out[row], {round_to<T>(gradients)});
  }
};

template <Kind kKind, typename T>
struct DifferentiateGate {
  float limit;
  Rows<T> x, upstream, out;

  template <bool kWhole>
  __device__ void operator()(uint32_t row, Share<1, kWhole> share) const {
    const int64_t width = upstream.width();
    const Row<T> source = x[row], target = out[row];
    await_inputs();
    Floats gates = widen(share.load(source.slice(0, width))[0]);
    Floats ups = widen(share.load(source.slice(width, width))[0]);
    const Floats given = widen(share.load(upstream[row])[0]);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const bool gate_capped = gates[i] > limit, up_capped = fabsf(ups[i]) > limit;
      const Tangent gate = tangent_at<kKind, T>(gate_capped ? limit : gates[i]);
      const float up = up_capped ? copysignf(limit, ups[i]) : ups[i];
      const float factor = kKind == Kind::kClampedSwiglu ? up + 1.0f : up;
      gates[i] = gate_capped ? 0.0f : given[i] * factor * gate.slope;
      ups[i] = up_capped ? 0.0f : given[i] * gate.value;
    }
    share.store(target.slice(0, width), {round_to<T>(gates)});
    share.store(target.slice(width, width), {round_to<T>(ups)});
  }
};

void activation_backward(Tensor x, Tensor upstream, tvm::ffi::String kind, bool gated, double limit,
                         Tensor out) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Rows<T> inputs(x), given(upstream), outputs(out);
    const auto run = [&](const auto& work) {
      launch_each_share<1>(x, given.count(), given.width(), in_whole_packs(inputs, given, outputs), work);
    };
    switch_kind(kind, [&](auto constant) {
      constexpr Kind kKind = decltype(constant)::value;
      if (gated) {
        run(DifferentiateGate<kKind, T>{static_cast<float>(limit), inputs, given, outputs});
      } else if constexpr (kKind == Kind::kGelu || kKind == Kind::kGeluTanh) {
        run(Differentiate<kKind, T>{inputs, given, outputs});
      } else {
        TVM_FFI_THROW(ValueError) << kind << " needs a gate";
      }
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(activation_backward, activation_backward);

}  // namespace truewarp
