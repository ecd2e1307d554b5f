// Each format's rule from an extent to a scale, and from there to codes. reference.py takes the same steps.
#pragma once

#include <tvm/ffi/string.h>

#include "codes.cuh"
#include "extents.cuh"
#include "truewarp/cuda/approximate.cuh"

namespace truewarp::quantization {

enum class Format { kInt8, kInt8WithZeros, kFp8, kNvfp4, kMxfp4 };

inline Format find_format(const tvm::ffi::String& name, bool with_zeros) {
  if (name == "int8") return with_zeros ? Format::kInt8WithZeros : Format::kInt8;
  if (name == "fp8") return Format::kFp8;
  if (name == "nvfp4") return Format::kNvfp4;
  if (name != "mxfp4") TVM_FFI_THROW(ValueError) << "unknown format " << name;
  return Format::kMxfp4;
}

TW_INLINE constexpr bool has_four_bits(Format format) {
  return format == Format::kNvfp4 || format == Format::kMxfp4;
}

constexpr float kSmallestScale = 0x1p-126f, kLargestScale = 448 * 0x1p117f;

// 1 / `scale`, correctly rounded, for NaN or a scale within those bounds. These are the compiler's own steps,
// without its branch for other numbers.
__device__ __forceinline__ float reciprocal(float scale) {
#ifdef __HIPCC__
  return 1.0f / scale;
#else
  const float guess = fast_reciprocal(scale);
  return fmaf(guess, -fmaf(scale, guess, -1.0f), guess);
#endif
}

struct Scale {
  // What is stored: an fp32 scale, and a zero point or a scale of one byte.
  float wide;
  int narrow;
  // Takes elements to codes.
  float multiplier;
};

// Finds the fp32 scale of a block, or in NVFP4 the global scale of a row.
class WideRule {
 public:
  WideRule(Format format, bool power_of_two)
      : step_(1.0 / steps_in(format)),
        smallest_(format == Format::kNvfp4 ? kSmallestScale * 0x1p9f : kSmallestScale),
        widest_(format == Format::kNvfp4 ? 6.0f : 1.0f),
        dropped_(power_of_two ? (1 << kMantissaBits) - 1 : 0) {}

  __device__ Scale operator()(const Extent<false>& extent) const { return of_size(extent[0]); }

  __device__ Scale operator()(const Extent<true>& extent) const {
    Scale scale = of_size(extent[0] * 0.5f + extent[1] * 0.5f);
    scale.narrow = __float2int_rn(fmaxf(extent[1] * scale.multiplier, 0.0f)) - 128;
    return scale;
  }

  // Completes a scale that was given, and so may be any number.
  __device__ Scale operator()(const Scale& given) const {
    return {given.wide, given.narrow, 1.0f / (given.wide * widest_)};
  }

 private:
  static double steps_in(Format format) {
    if (format == Format::kInt8WithZeros) return 127.5;
    return format == Format::kInt8 ? 127 : format == Format::kFp8 ? 448 : 6 * 448;
  }

  __device__ Scale of_size(float size) const {
    const uint32_t bits = (__float_as_uint(fmaxf(size * step_, smallest_)) + dropped_) & ~dropped_;
    const float scale = size < INFINITY ? __uint_as_float(bits) : quiet_nan();
    return {scale, 0, reciprocal(scale * widest_)};
  }

  float step_, smallest_;
  // A global scale's multiplier takes a group's peak to that group's scale, so it includes the largest code.
  float widest_;
  uint32_t dropped_;
};

__device__ __forceinline__ Scale nvfp4_scale(float peak, const Scale& global) {
  const uint32_t code = to_e4m3(peak < INFINITY ? peak * global.multiplier : quiet_nan(), 0.0f);
  const float step = from_e4m3(code).x * global.wide;
  const bool is_usable = step >= kSmallestScale && step <= kLargestScale;
  return {0.0f, static_cast<int>(code), reciprocal(is_usable ? step : quiet_nan())};
}

__device__ __forceinline__ Scale mxfp4_scale(float peak) {
  if (!(peak < INFINITY)) return {0.0f, kE8m0Nan, quiet_nan()};
  const int code = max(static_cast<int>(__float_as_uint(peak) >> kMantissaBits) - 2, 0);
  return {0.0f, code, __uint_as_float((254 - code) << kMantissaBits)};
}

enum class Code { kInt8, kE4m3, kE2m1 };

// Calls `body` with the format's kind of code as a constant. A kernel branches here, which is far quicker to
// compile than a kernel for each format.
template <typename Body>
__device__ __forceinline__ void switch_code(Format format, Body&& body) {
  if (format == Format::kFp8) return body(std::integral_constant<Code, Code::kE4m3>{});
  if (has_four_bits(format)) return body(std::integral_constant<Code, Code::kE2m1>{});
  body(std::integral_constant<Code, Code::kInt8>{});
}

// The codes of a pack. Those of four bits fill only `x`.
template <Code kCode, typename T>
__device__ __forceinline__ uint2 encode(const Pack<T>& pack, const Scale& scale) {
  Floats x = widen_here(pack);
  if constexpr (kCode == Code::kE2m1) {
    const uint32_t signs = scale.multiplier == scale.multiplier ? 0x88888888u : 0;
    return {to_e2m1_sizes(x, scale.multiplier * 0.125f) | (signs_by_fours(pack) & signs), 0};
  } else {
#pragma unroll
    for (float& value : x.values) {
      value *= scale.multiplier;
      if constexpr (kCode == Code::kInt8) value += scale.narrow;
    }
    if constexpr (kCode == Code::kE4m3) {
      const auto four = [&](int i) { return to_e4m3(x[i], x[i + 1]) | to_e4m3(x[i + 2], x[i + 3]) << 16; };
      return {four(0), four(4)};
    } else {
      return {to_int8(x[0], x[1], x[2], x[3]), to_int8(x[4], x[5], x[6], x[7])};
    }
  }
}

// The codes of a run. Those of four bits fill only `x` and `y`.
template <Code kCode, typename T>
__device__ __forceinline__ uint4 encode(const Run<T>& run, const Scale& scale) {
  const uint2 first = encode<kCode>(run[0], scale), second = encode<kCode>(run[1], scale);
  return kCode == Code::kE2m1 ? uint4{first.x, second.x, 0, 0} : uint4{first.x, first.y, second.x, second.y};
}

}  // namespace truewarp::quantization
