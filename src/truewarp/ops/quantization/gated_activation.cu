#include "../activation/gate.cuh"
#include "rows.cuh"

namespace truewarp::quantization {
namespace {

// The rows of `gated_activation`.
template <typename T>
struct Gated {
  Kind kind;
  float limit;
  Rows<T> x;

  template <int kRuns>
  __device__ auto open(const Place<kRuns, true>& place) const {
    const Row<T> both = x[place.row], up = both.slice(place.width * kRunSize, place.width * kRunSize);
    place.locate(both);
    place.locate(up);
    return [this, both, up](const Place<kRuns, true>& place, Run<T>(&gates)[kRuns]) {
      Run<T> ups[kRuns];
      place.load(both, gates);
      place.load(up, ups);
      if (kind == Kind::kSilu) return apply<Kind::kSilu>(gates, ups);
      if (kind == Kind::kGelu) return apply<Kind::kGelu>(gates, ups);
      if (kind == Kind::kGeluTanh) return apply<Kind::kGeluTanh>(gates, ups);
      apply<Kind::kClampedSwiglu>(gates, ups);
    };
  }

  template <Kind kKind, int kRuns>
  __device__ void apply(Run<T> (&gates)[kRuns], const Run<T> (&ups)[kRuns]) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int i = 0; i < kRunPacks; ++i) gates[run][i] = gate_pack<kKind>(gates[run][i], ups[run][i], limit);
    }
  }
};

// Returns whether it took the call.
bool try_gated_activation_quantize(Tensor x, tvm::ffi::String name, double limit, TW_TARGET_PARAMETERS) {
  const Target target(TW_TARGET_ARGUMENTS);
  Kind kind = Kind::kSilu;
  switch_kind(name, [&](auto constant) { kind = constant; });
  bool taken = false;
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    if constexpr (sizeof(T) == 2) {
      const Gated<T> source{kind, static_cast<float>(limit), Rows<T>(x)};
      taken = in_whole_runs(source.x) && launch_rows<T>(x, source, target);
    }
  });
  return taken;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(try_gated_activation_quantize, try_gated_activation_quantize);

}  // namespace truewarp::quantization
