// The filter of one thread's eight channels. Every output comes from `slide`, whatever holds its inputs.
#pragma once

#include "../activation/activate.cuh"
#include "truewarp/cuda/shares.cuh"

namespace truewarp {

// A narrower filter has the last of these taps.
constexpr int kTaps = 4;
constexpr int kPast = kTaps - 1;

template <typename T>
struct Weights {
  // A row for each channel.
  RowArray<T, 1> taps, bias;
  // The taps are one aligned array of `kTaps` to a channel, so a thread's are whole packs.
  bool dense;

  Weights(Tensor weight, const MaybeTensor& biases)
      : taps(weight),
        bias(biases),
        dense(weight.size(1) == kTaps && weight.IsContiguous() &&
              reinterpret_cast<uintptr_t>(weight.data_ptr()) % kVectorBytes == 0) {}

  __device__ int first_tap() const { return kTaps - taps.width(); }
};

template <typename T>
class Filter {
 public:
  template <bool kWhole>
  __device__ Filter(const Weights<T>& weights, Share<1, kWhole> share, int64_t channels)
      : first_tap_(weights.first_tap()),
        bias_(weights.bias ? share.load(weights.bias.first())[0] : Pack<T>{}) {
    if (kWhole && weights.dense) {
      const T* own =
          weights.taps.first().data + (share.column < channels ? int64_t{share.column} * kTaps : 0);
#pragma unroll
      for (int i = 0; i < kTaps; ++i) taps_[i] = load_whole(own + i * kPackSize);
      return;
    }
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      taps_[i] = {};
#pragma unroll 1
      for (int index = i * kPackSize; index < (i + 1) * kPackSize; ++index) {
        const int64_t channel = share.column + index / kTaps, column = index % kTaps - first_tap_;
        shift(taps_[i], channel < channels && column >= 0 ? weights.taps.row(channel)[column] : T{});
      }
    }
  }

  // Calls `emit(i, output)` for the token `inputs[kPast + i]`, from first to last.
  template <int kRows, typename Emit>
  __device__ void slide(const Pack<T> (&inputs)[kRows], Emit emit) const {
    Floats weights[kTaps];
#pragma unroll
    for (int i = 0; i < kTaps; ++i) weights[i] = widen(taps_[i]);
#pragma unroll
    for (int token = 0; token < kRows - kPast; ++token) {
      Floats sums = widen(bias_);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        // A weight of zero would not do for a missing tap, because the input may be infinite.
        if (tap < kTaps - 2 && tap < first_tap_) continue;
        const Floats values = widen(inputs[token + tap]);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) {
          const int index = i * kTaps + tap;
          sums[i] = fmaf(weights[index / kPackSize][index % kPackSize], values[i], sums[i]);
        }
      }
#pragma unroll
      for (float& sum : sums.values) sum = activate<Kind::kSilu, T>(sum);
      emit(token, round_to<T>(sums));
    }
  }

 private:
  int first_tap_;
  Pack<T> bias_;
  // Channel by channel, as they are stored.
  Pack<T> taps_[kTaps];
};

}  // namespace truewarp
