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

// The sizes of eight codes, the first in the lowest four bits, for `values` times eight times `eighth`. In
// eighths, the product saturates for free. NaN gives 0.
//
// The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are evenly spaced up to 2 and up to 4, and the last begins
// past 5. So a code is the least of three lines, and a sum with 2^23 leaves each of those rounded in its low
// bits.
__device__ __forceinline__ uint32_t to_e2m1_sizes(const Floats& values, float eighth) {
  // The float below 0.8 takes 5/8 to just under a half, and the next float to just over.
  constexpr float kLastSlope = 0x1.999998p-1f;
  const auto code = [&](int index) {
    const float size = __saturatef(fabsf(values[index]) * eighth);
    const auto line = [&](float slope, float start) {
      return __float_as_uint(fmaf(size, slope, 0x1p23f + start));
    };
    return min(min(line(16.0f, 0.0f), line(8.0f, 2.0f)), line(kLastSlope, 6.0f));
  };
  const auto half = [&](int first) {
    return ((code(first + 3) * 16 + code(first + 2)) * 16 + code(first + 1)) * 16 + code(first);
  };
  return __byte_perm(half(0), half(4), 0x5410);
}

// Each element's sign is the top one of its four bits. The others mean nothing.
template <typename T>
__device__ __forceinline__ uint32_t signs_by_fours(const Pack<T>& pack) {
  uint32_t words[sizeof(pack) / sizeof(uint32_t)];
  memcpy(words, &pack, sizeof(pack));
  // The top bytes of four elements.
  const auto tops = [&](int first) {
    if constexpr (sizeof(T) == 2)
      return __byte_perm(words[first / 2], words[first / 2 + 1], 0x7531);
    else
      return __byte_perm(__byte_perm(words[first], words[first + 1], 0x73),
                         __byte_perm(words[first + 2], words[first + 3], 0x73), 0x5410);
  };
  const uint32_t even = __byte_perm(tops(0), tops(4), 0x6420), odd = __byte_perm(tops(0), tops(4), 0x7531);
  return (even >> 4 & 0x0F0F0F0Fu) | (odd & 0xF0F0F0F0u);
}

// Decodes the low four bits.
__device__ __forceinline__ float from_e2m1(uint32_t code) {
  return __uint_as_float(code >> 3 << 31 | (code & 7) << 22) * 0x1p126f;
}

__device__ __forceinline__ float from_e8m0(uint32_t code) {
  return code == kE8m0Nan ? quiet_nan() : code == 0 ? 0x1p-127f : __uint_as_float(code << kMantissaBits);
}

}  // namespace truewarp::quantization
