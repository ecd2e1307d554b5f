#include "gate.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

template <Kind kKind, typename T>
struct Activate {
  Rows<T> x, out;

  template <int kPacks, bool kWhole>
  __device__ void operator()(uint32_t row, Share<kPacks, kWhole> share) const {
    const Row<T> source = x[row], target = out[row];
    share.locate(source);
    scheduling_fence();
    await_inputs();
    Packs<T, kPacks> packs = share.load(source);
    if (kPacks > 1) scheduling_fence();
#pragma unroll
    for (Pack<T>& pack : packs.packs) {
      Floats values = widen(pack);
#pragma unroll
      for (float& value : values.values) value = activate<kKind, T>(value);
      pack = round_to<T>(values);
    }
    share.store(target, packs);
  }
};

template <Kind kKind, typename T>
struct ActivateGate {
  float limit;
  Rows<T> x, out;

  template <int kPacks, bool kWhole>
  __device__ void operator()(uint32_t row, Share<kPacks, kWhole> share) const {
    const Row<T> both = x[row], target = out[row];
    const Row<T> gate = both.slice(0, target.width), up = both.slice(target.width, target.width);
    share.locate(gate);
    share.locate(up);
    scheduling_fence();
    await_inputs();
    Packs<T, kPacks> gates = share.load(gate);
    const Packs<T, kPacks> ups = share.load(up);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) gates[i] = gate_pack<kKind>(gates[i], ups[i], limit);
    share.store(target, gates);
  }
};

void activation(Tensor x, tvm::ffi::String kind, bool gated, double limit, Tensor out) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Rows<T> inputs(x), outputs(out);
    const int64_t rows = outputs.count(), width = outputs.width();
    const bool whole = in_whole_packs(inputs, outputs);
    switch_kind(kind, [&](auto constant) {
      constexpr Kind kKind = decltype(constant)::value;
      if (gated) {
        // With both halves, one pack of the output is already two in flight.
        const ActivateGate<kKind, T> work{static_cast<float>(limit), inputs, outputs};
        launch_each_share<1>(x, rows, width, whole, work);
      } else if constexpr (kKind == Kind::kGelu || kKind == Kind::kGeluTanh) {
        launch_each_share<2>(x, rows, width, whole, Activate<kKind, T>{inputs, outputs});
      } else {
        TVM_FFI_THROW(ValueError) << kind << " needs a gate";
      }
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(activation, activation);

}  // namespace truewarp
