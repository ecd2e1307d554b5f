// The formats whose codes are integers on an even grid. layouts.py names the fields at these offsets.
#pragma once

#include "codes.h"

namespace truewarp::gguf {

// Q4_0, Q4_1, Q5_0 and Q5_1. Without a minimum, the codes are centred.
template <int kBits, bool kMinimum>
struct SmallBlock : BlockLayout<32, 2 + 2 * kMinimum + 4 * kBits, kMinimum ? 0 : 1 << (kBits - 1)> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    constexpr int kHigh = 2 + 2 * kMinimum, kLow = kHigh + 4 * (kBits - 4);
    auto codes = fields<4>(block.columns(kLow), part);
    if constexpr (kBits == 5) codes |= block.bits(block.pair(kHigh + 2 * part)) << 4;
    return {codes, half_at(block, 0), kMinimum ? half_at(block, 2) : 0.0f};
  }
};

using Q4_0 = SmallBlock<4, false>;
using Q4_1 = SmallBlock<4, true>;
using Q5_0 = SmallBlock<5, false>;
using Q5_1 = SmallBlock<5, true>;

struct Q8_0 : BlockLayout<32, 34, 128> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    return {block.columns(2 + 16 * part) ^ in_each_byte(kZero), half_at(block, 0)};
  }
};

// In a K format's array, each run of `kRun` bytes holds that many columns in its lowest `kWidth` bits, then
// as many in the next bits, and so on.
template <int kWidth, int kRun, typename Reader>
TW_INLINE auto layered(const Reader& block, int offset, int part) {
  constexpr int kPartsInRun = kRun / kPartColumns, kLayers = 8 / kWidth;
  const int layer = part / kPartsInRun;
  return fields<kWidth>(block.columns(offset + layer / kLayers * kRun + part % kPartsInRun * kPartColumns),
                        layer % kLayers);
}

struct Q2_K : BlockLayout<256, 84> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const uint32_t factors = block.byte(part);
    return {layered<2, 32>(block, 16, part), half_at(block, 80) * field<4>(factors, 0),
            -half_at(block, 82) * field<4>(factors, 1)};
  }
};

struct Q3_K : BlockLayout<256, 110, 4> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const int factor =
        field<4>(block.byte(96 + part % 8), part / 8) | field<2>(block.byte(104 + part % 4), part / 4) << 4;
    return {layered<2, 32>(block, 32, part) | layered<1, 32>(block, 0, part) << 2,
            half_at(block, 108) * (factor - 32)};
  }
};

// Q4_K and Q5_K.
template <int kBits>
struct LargeBlock : BlockLayout<256, 16 + 32 * kBits> {
  // The scale's (`which` 0) or the minimum's (1), for group `4 * half + index` of 32 columns. The first four
  // groups have theirs in six bits of a byte, and the last four have what is left over.
  template <typename Reader>
  static TW_INLINE int factor(const Reader& block, int which, int half, int index) {
    const uint32_t first = block.byte(4 + 4 * which + index);
    return half == 0 ? first & 63 : field<4>(block.byte(12 + index), which) | (first >> 2 & 0x30);
  }

  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    auto codes = layered<4, 32>(block, 16 + 32 * (kBits - 4), part);
    if constexpr (kBits == 5) codes |= layered<1, 32>(block, 16, part) << 4;
    return {codes, half_at(block, 0) * factor(block, 0, part / 8, part / 2 % 4),
            -half_at(block, 2) * factor(block, 1, part / 8, part / 2 % 4)};
  }
};

using Q4_K = LargeBlock<4>;
using Q5_K = LargeBlock<5>;

struct Q6_K : BlockLayout<256, 210, 32> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    return {layered<4, 64>(block, 0, part) | layered<2, 32>(block, 128, part) << 4,
            half_at(block, 208) * static_cast<int8_t>(block.byte(192 + part))};
  }
};

}  // namespace truewarp::gguf
