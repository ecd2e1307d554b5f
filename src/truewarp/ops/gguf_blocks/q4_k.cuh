// Q4_K, the commonest format, with a decoder of its own for the weight-only kernels. At 4.5 bits a weight,
// a Hopper multiprocessor can issue only about five instructions for each weight that memory brings it.
#pragma once

#include "../weight_only/decoders.cuh"
#include "reader.cuh"

namespace truewarp::gguf {

// A nibble is masked where it lies, which is a float already: a subnormal one, if nothing is added to it.
// For bf16, one multiply-add then makes the weight, but 2^48 too small, because the scale that would undo all
// of 2^-149 overflows. No digit is lost, and the kernel scales its sums back. fp16 lacks the range for that,
// so there a nibble goes under an exponent that gives it a unit of 1, and that power is then subtracted.
template <typename T>
class TunedQ4_K {
  static constexpr bool kSubnormal = std::is_same_v<T, __nv_bfloat16>;
  // The power of two that a byte is put under, at bit 16, to become a float.
  static constexpr float kOrigin = 0x1p7f;

 public:
  static constexpr int kStepBytes = 144, kAlignment = 16;
  static constexpr float kSumScale = kSubnormal ? 0x1p48f : 1.0f;

  __device__ TunedQ4_K(const uint8_t* bytes, int quarter)
      : low_(reinterpret_cast<const uint16_t*>(bytes + 16) + quarter) {
    const uint4 header = *reinterpret_cast<const uint4*>(bytes);
    scale_ = QuarterReader::half(header.x) * (kSubnormal ? 0x1p101f : 1.0f);
    minimum_ = QuarterReader::half(header.x >> 16) * (-1.0f / kSumScale);
    const uint32_t first[] = {header.y, header.z};
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      factors_[which][0] = fields<6>(first[which], 0);
      factors_[which][1] = fields<4>(header.w, which) | (first[which] >> 2 & in_each_byte(0x30));
    }
  }

  __device__ __forceinline__ void decode(int group, uint32_t (&pairs)[4]) {
    const float scale = times_factor(scale_, 0, group), offset = times_factor(minimum_, 1, group);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      // Two groups share their bytes.
      if (group % 2 == 0) codes_[i] = low_[8 * group + 4 * i];
      const int shift = group % 2 * 4;
      pairs[i] =
          round_pair<T>(weight(codes_[i], shift, scale, offset), weight(codes_[i], shift + 8, scale, offset));
    }
  }

 private:
  __device__ __forceinline__ float times_factor(float unit, int which, int group) const {
    const uint32_t raised = __byte_perm(factors_[which][group / 4], 0x43000000u, 0x7044 | group % 4 << 8);
    return fmaf(__uint_as_float(raised), unit, -kOrigin * unit);
  }

  static __device__ __forceinline__ float weight(uint32_t codes, int shift, float scale, float offset) {
    if constexpr (kSubnormal) {
      return fmaf(__uint_as_float(codes & 15 << shift), scale * (1.0f / (1 << shift)), offset);
    } else {
      const uint32_t power = (127 + 23 - shift) << 23;
      const uint32_t raised = weight_only::mask_and_flip(codes, 15 << shift, power);
      return fmaf(__uint_as_float(raised) - __uint_as_float(power), scale, offset);
    }
  }

  const uint16_t* low_;
  float scale_, minimum_;
  // Of the scale and of the minimum, a byte for each group.
  uint32_t factors_[2][2];
  uint32_t codes_[4];
};

}  // namespace truewarp::gguf
