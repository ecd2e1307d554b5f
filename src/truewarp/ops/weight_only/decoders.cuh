// This family's formats, as decoders (see stream.cuh). Each gives exactly the weights of `dequantize`.
#pragma once

#include <cuda_fp8.h>

#include "scales.cuh"

namespace truewarp::weight_only {

template <typename T>
using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

template <typename To, typename From>
__device__ __forceinline__ To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <typename T>
__device__ __forceinline__ uint32_t round_pair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    return bits_as<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

// (word & mask) ^ flips in one instruction. With two constants the compiler would take two.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(flips));
  return word;
}

// Codes of 2 or 4 bits in the order of packing.py. As the mantissa of a power of two whose unit is 1, a code
// needs no conversion. The zero comes off exactly, and the product with the scale is the one rounding.
template <typename T, int kBits>
class NarrowCodes {
  static constexpr uint32_t kPower = std::is_same_v<T, __half> ? 0x6400 : 0x4300, kBothHalves = 0x10001;

 public:
  using Scales = RowScales<uint16_t, Zeros::kAlways>;
  static constexpr int kStepBytes = kStep * kBits / 8, kAlignment = kGroup * kBits / 8;

  __device__ NarrowCodes(const uint8_t* bytes, int quarter, const Scales& scales, int half)
      : bytes_(bytes + quarter * kBits), half_(half) {
    scales.convert(terms_, [](uint32_t scale, uint32_t zero) { return scale + ((kPower + zero) << 16); });
  }

  __device__ __forceinline__ void decode(int group, uint32_t (&pairs)[4]) const {
    const Pair<T> terms = bits_as<Pair<T>>(Scales::share(terms_, half_, group));
    const Pair<T> scale{terms.x, terms.x}, zero{terms.y, terms.y};
    const uint8_t* own = bytes_ + group * kAlignment;
    const uint32_t word = kBits == 4 ? *reinterpret_cast<const uint32_t*>(own)
                                     : __byte_perm(*reinterpret_cast<const uint16_t*>(own), 0, 0x4140);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t raised =
          mask_and_flip(word >> i * kBits, ((1 << kBits) - 1) * kBothHalves, kPower * kBothHalves);
      pairs[i] = bits_as<uint32_t>(__hmul2(__hsub2(bits_as<Pair<T>>(raised), zero), scale));
    }
  }

 private:
  const uint8_t* bytes_;
  int half_;
  uint32_t terms_[Scales::kCount];
};

// int8 with fp32 scales, or uint8 with scales in T. The same trick in fp32, since bf16 has too few digits.
template <typename T, bool kSigned>
class ByteCodes {
  // In these, a unit is bit 0 and bit 8. Flipping a signed code's top bit adds 128, as it does to its zero.
  static constexpr uint32_t kLow = 0x4B000000 | kSigned << 7, kHigh = 0x47000000 | kSigned << 15;

 public:
  using Scales = RowScales<std::conditional_t<kSigned, uint32_t, uint16_t>, Zeros::kOptional>;
  static constexpr int kStepBytes = kStep, kAlignment = 16;

  __device__ ByteCodes(const uint8_t* bytes, int quarter, const Scales& scales, int half)
      : codes_(reinterpret_cast<const uint16_t*>(bytes) + quarter), half_(half) {
    scales.convert(scales_, [](uint32_t scale, uint32_t) {
      return kSigned ? bits_as<float>(scale) : static_cast<float>(bits_as<T, uint16_t>(scale));
    });
    scales.convert(zeros_, [](uint32_t, uint32_t zero) { return bits_as<float>(zero ^ kLow); });
  }

  __device__ __forceinline__ void decode(int group, uint32_t (&pairs)[4]) const {
    const float scale = Scales::share(scales_, half_, group), low_zero = Scales::share(zeros_, half_, group);
    const float high_zero = low_zero - (0x1p23f - 0x1p15f);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = codes_[group * 16 + i * 4];
      const float first = __uint_as_float(mask_and_flip(codes, 0xFF, kLow)) - low_zero;
      const float second = __uint_as_float(mask_and_flip(codes, 0xFF00, kHigh)) - high_zero;
      pairs[i] = round_pair<T>(first * scale, second * scale);
    }
  }

 private:
  const uint16_t* codes_;
  int half_;
  float scales_[Scales::kCount], zeros_[Scales::kCount];
};

__device__ __forceinline__ float2 widen_e4m3(uint16_t codes) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
}

template <typename T>
class Fp8 {
 public:
  using Scales = RowScales<uint32_t, Zeros::kNever>;
  static constexpr int kStepBytes = kStep, kAlignment = 16;

  __device__ Fp8(const uint8_t* bytes, int quarter, const Scales& scales, int half)
      : codes_(reinterpret_cast<const uint16_t*>(bytes) + quarter), half_(half) {
    scales.convert(scales_, [](uint32_t scale, uint32_t) { return bits_as<float>(scale); });
  }

  __device__ __forceinline__ void decode(int group, uint32_t (&pairs)[4]) const {
    const float scale = Scales::share(scales_, half_, group);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 codes = widen_e4m3(codes_[group * 16 + i * 4]);
      pairs[i] = round_pair<T>(codes.x * scale, codes.y * scale);
    }
  }

 private:
  const uint16_t* codes_;
  int half_;
  float scales_[Scales::kCount];
};

// Returns a byte's two e2m1 codes. Their bits, moved to the same fields of an fp16, are 2^-14 of them.
__device__ __forceinline__ float2 widen_e2m1(uint32_t byte) {
  const uint32_t signs = byte * (0x1001u << 12) & 0x80008000, sizes = byte * (0x1001u << 9) & 0x0E000E00;
  const uint32_t small = signs | sizes;
  return __half22float2(__hmul2(bits_as<__half2>(small), bits_as<__half2>(0x74007400u)));
}

// NVFP4's scales are e4m3, and the row has one more.
class Nvfp4Scales : public RowScales<uint8_t, Zeros::kNever, 8> {
 public:
  __device__ Nvfp4Scales(const Weights& weights, int expert, int row, int step)
      : RowScales(weights, expert, row, step),
        source_(reinterpret_cast<const float*>(weights.global_scales.row(expert, row))) {}

  __device__ __forceinline__ void fetch() {
    RowScales::fetch();
    global_ = *source_;
  }

  __device__ float value(uint32_t bits) const { return widen_e4m3(bits).x * global_; }

 private:
  const float* source_;
  float global_;
};

// MXFP4's are bare exponents. The least is subnormal in fp32, and the greatest is NaN.
struct Mxfp4Scales : RowScales<uint8_t, Zeros::kNever> {
  using RowScales::RowScales;

  __device__ float value(uint32_t bits) const { return bits_as<float>(bits << 23 | (bits % 255 == 0) << 22); }
};

template <typename T, typename Fp4Scales>
class Fp4 {
 public:
  using Scales = Fp4Scales;
  static constexpr int kPerGroup = Scales::kCount / 4;
  static constexpr int kStepBytes = kStep / 2, kAlignment = 16 / kPerGroup;

  __device__ Fp4(const uint8_t* bytes, int quarter, const Scales& scales, int half)
      : bytes_(bytes + quarter), half_(half) {
    scales.convert(scales_, [&](uint32_t scale, uint32_t) { return scales.value(scale); });
  }

  __device__ __forceinline__ void decode(int group, uint32_t (&pairs)[4]) const {
    const float first = Scales::share(scales_, half_, group * kPerGroup);
    const float second = kPerGroup == 1 ? first : Scales::share(scales_, half_, group * kPerGroup + 1);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 codes = widen_e2m1(bytes_[group * 16 + i * 4]);
      const float scale = i < 2 ? first : second;
      pairs[i] = round_pair<T>(codes.x * scale, codes.y * scale);
    }
  }

 private:
  const uint8_t* bytes_;
  int half_;
  float scales_[Scales::kCount];
};

// clang-format off
template <typename T> using Uint2 = NarrowCodes<T, 2>;
template <typename T> using Uint4 = NarrowCodes<T, 4>;
template <typename T> using Uint8 = ByteCodes<T, false>;
template <typename T> using Int8 = ByteCodes<T, true>;
template <typename T> using Nvfp4 = Fp4<T, Nvfp4Scales>;
template <typename T> using Mxfp4 = Fp4<T, Mxfp4Scales>;
// clang-format on

}  // namespace truewarp::weight_only
