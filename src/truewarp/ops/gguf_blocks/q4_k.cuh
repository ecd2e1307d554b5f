// Q4_K, the commonest format, with a decoder of its own for the weight-only kernels. At 4.5 bits a weight,
// a Hopper multiprocessor can issue only about five instructions for each weight that memory brings it.
#pragma once

#include "../weight_only/decoders.cuh"
#include "integer_formats.h"
#include "reader.cuh"

namespace truewarp::gguf {

// A nibble is masked where it lies, which is a float already: a subnormal one, if nothing is added to it.
// For bf16, one multiply-add then makes the weight, but 2^48 too small, because the scale that would undo all
// of 2^-149 overflows. No digit is lost, and the kernel scales its sums back. fp16 lacks the range for that,
// so there a nibble goes under an exponent that gives it a unit of 1, and that power is then subtracted.
template <typename T>
class TunedQ4_K {
  static constexpr bool kSubnormal = std::is_same_v<T, __nv_bfloat16>;

 public:
  static constexpr int kStepBytes = Q4_K::kBytes, kAlignment = 16;
  static constexpr float kSumScale = kSubnormal ? 0x1p48f : 1.0f;

  // Each of a row's four lanes works out the terms of two groups: `quarter` and `quarter + 4`.
  __device__ TunedQ4_K(const uint8_t* bytes, int quarter)
      : low_(reinterpret_cast<const uint16_t*>(bytes + 16) + quarter) {
    const QuarterReader block{bytes, nullptr, quarter};
    const uint32_t halves = *reinterpret_cast<const uint32_t*>(bytes);
    // An odd group has the high nibbles, which are 16 times as large.
    const float scale = block.half(halves) * (!kSubnormal ? 1.0f : quarter % 2 ? 0x1p97f : 0x1p101f);
    const float offset = block.half(halves >> 16) * (-1.0f / kSumScale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scales_[half] = scale * Q4_K::factor(block, 0, half, quarter);
      offsets_[half] = offset * Q4_K::factor(block, 1, half, quarter);
    }
  }

  __device__ __forceinline__ void decode(int group, uint32_t (&pairs)[4]) {
    const float scale = __shfl_sync(kWholeWarp, scales_[group / 4], group % 4, 4);
    const float offset = __shfl_sync(kWholeWarp, offsets_[group / 4], group % 4, 4);
    const auto weight = [&](uint32_t codes, int byte) {
      const int shift = 8 * byte + group % 2 * 4;
      if constexpr (kSubnormal) {
        return fmaf(__uint_as_float(codes & 15 << shift), byte ? scale * 0x1p-8f : scale, offset);
      } else {
        const uint32_t power = (127 + 23 - shift) << 23;
        const uint32_t raised = weight_only::mask_and_flip(codes, 15 << shift, power);
        return fmaf(__uint_as_float(raised) - __uint_as_float(power), scale, offset);
      }
    };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Two groups share their bytes.
      if (group % 2 == 0) codes_[i] = low_[8 * group + 4 * i];
      pairs[i] = round_pair<T>(weight(codes_[i], 0), weight(codes_[i], 1));
    }
  }

 private:
  const uint16_t* low_;
  float scales_[2], offsets_[2];
  uint32_t codes_[4];
};

}  // namespace truewarp::gguf
