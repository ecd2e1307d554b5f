// Conversions between floats and the codes of int8, e4m3, e2m1 and e8m0. All round to nearest, with ties to
// even, and saturate. Where a device lacks the instruction, arithmetic gives the same codes.
#pragma once

#include "truewarp/cuda/packs.cuh"

namespace truewarp::quantization {

constexpr int kMantissaBits = 23;
constexpr uint32_t kExponentMask = 0x7F800000u;
constexpr uint32_t kE4m3Nan = 0x7F, kE8m0Nan = 0xFF;

// torch's, where arithmetic would give another.
__device__ __forceinline__ float quiet_nan() { return __uint_as_float(0x7FC00000u); }

// Four codes, the first in the lowest byte. NaN gives 0.
__device__ __forceinline__ uint32_t to_int8(float a, float b, float c, float d) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint32_t word;
  asm("{.reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, high;}"
      : "=r"(word)
      : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d)));
  return word;
#else
  const auto code = [](float x) -> uint32_t {
    return x != x ? 0 : __float2int_rn(fminf(fmaxf(x, -128.0f), 127.0f)) & 0xFF;
  };
  return code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
#endif
}

// Two codes, the first in the low byte.
__device__ __forceinline__ uint32_t to_e4m3(float a, float b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(a), "f"(b));
  return pair;
#else
  const auto code = [](float x) -> uint32_t {
    const float size = fminf(fabsf(x), 448.0f);
    // A sum with this has the code's precision. The last product lines the two formats' subnormals up.
    const float coarse = fmaxf(__uint_as_float(__float_as_uint(size) & kExponentMask), 0x1p-6f) * 0x1p20f;
    const uint32_t magnitude = __float_as_uint((size + coarse - coarse) * 0x1p-120f) >> 20;
    return x != x ? kE4m3Nan : magnitude | __float_as_uint(x) >> 31 << 7;
  };
  return code(a) | code(b) << 8;
#endif
}

// Decodes the two low bytes.
__device__ __forceinline__ float2 from_e4m3(uint32_t pair) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint32_t word;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(static_cast<uint16_t>(pair)));
  __half2 halves;
  memcpy(&halves, &word, sizeof(word));
  return __half22float2(halves);
#else
  const auto value = [](uint32_t code) {
    const uint32_t magnitude = code & 0x7F;
    return magnitude == kE4m3Nan ? quiet_nan()
                                 : __uint_as_float(code >> 7 << 31 | magnitude << 20) * 0x1p120f;
  };
  return {value(pair), value(pair >> 8)};
#endif
}

// Eight codes, the first in the lowest four bits, for `values` times eight times `eighth`. In eighths, the
// product saturates for free.
//
// The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are evenly spaced up to 2 and up to 4, and the last begins
// past 5. So a code is the least of three lines, and a sum with 2^23 leaves each of those rounded in its low
// bits.
__device__ __forceinline__ uint32_t to_e2m1(const Floats& values, float eighth) {
  constexpr float kShift = 0x1p23f;
  constexpr uint32_t kShiftBits = 0x4B000000u;
  // The float below 0.8 takes 5/8 to just under a half, and the next float to just over.
  constexpr float kLastSlope = 0x1.999998p-1f;
  uint32_t word = 0;
#pragma unroll
  for (int i = kPackSize - 1; i >= 0; --i) {
    const float size = __saturatef(fabsf(values[i]) * eighth);
    const auto line = [&](float slope, float start) {
      return __float_as_uint(fmaf(size, slope, kShift + start));
    };
    const uint32_t code = min(min(line(16.0f, 0.0f), line(8.0f, 2.0f)), line(kLastSlope, 6.0f));
    word = __funnelshift_l(__float_as_uint(values[i]), word, 1) * 8 + code;
  }
  // The high bits that came with every code but the last two have been shifted out.
  return word - kShiftBits - (kShiftBits << 4);
}

// Decodes the low four bits.
__device__ __forceinline__ float from_e2m1(uint32_t code) {
  return __uint_as_float(code >> 3 << 31 | (code & 7) << 22) * 0x1p126f;
}

__device__ __forceinline__ float from_e8m0(uint32_t code) {
  return code == kE8m0Nan ? quiet_nan() : code == 0 ? 0x1p-127f : __uint_as_float(code << kMantissaBits);
}

}  // namespace truewarp::quantization
