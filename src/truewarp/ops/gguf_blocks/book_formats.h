// The IQ formats, whose blocks index a code book. layouts.py names the fields at these offsets.
#pragma once

#include "codes.h"

namespace truewarp::gguf {

// IQ1's book holds -1, 0 and 1, and a column's bit of `downwards` moves it down, not up, by an eighth.
template <int kBytes>
struct Ternary : BlockLayout<256, kBytes, 16> {
  template <typename Reader, typename Index>
  static TW_INLINE CodesOf<Reader> look_up(const Reader& block, Index index, uint32_t downwards, float scale,
                                           int factor) {
    const auto centres = (fields<2>(block.template entries<8>(index), 0) ^ in_each_byte(2)) << 3;
    return {centres + in_each_byte(1) - 2 * block.bits(downwards), scale * 0.125f * (2 * factor + 1)};
  }
};

struct IQ1_S : Ternary<50> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const uint32_t low = block.pair(2 + 2 * part), mixed = block.pair(34 + part / 2 * 2);
    const auto index = [&](int i) { return field<8>(low, i) | field<3>(mixed, part % 2 * 2 + i) << 8; };
    return look_up(block, index, (mixed >> 15) * 0xFFFF, half_at(block, 0), field<3>(mixed, 4));
  }
};

struct IQ1_M : Ternary<56> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const uint32_t low = block.pair(2 * part), high = block.byte(32 + part);
    const auto index = [&](int i) { return field<8>(low, i) | (field<4>(high, i) & 7) << 8; };
    // The scale is spread over the top bits of the four words of factors.
    const auto nibble = [&](int i) { return block.pair(48 + 2 * i) >> 12 << 4 * i; };
    return look_up(block, index, field<1>(high, 3) * 0x00FF | field<1>(high, 7) * 0xFF00,
                   block.half(nibble(0) | nibble(1) | nibble(2) | nibble(3)),
                   field<3>(block.pair(48 + part / 4 * 2), part % 4));
  }
};

// IQ2's and IQ3's books hold magnitudes below 64, in entries of `kWidth`. Scales count in `1 / kDivisor`.
template <int kBytes, int kWidth, int kDivisor>
struct Magnitudes : BlockLayout<256, kBytes, 64> {
  template <typename Reader, typename Index>
  static TW_INLINE CodesOf<Reader> look_up(const Reader& block, Index index, uint32_t signs, int factor) {
    const auto sizes = block.template entries<kWidth>(index);
    return {in_each_byte(64) + sizes - 2 * (sizes & block.bits(signs) * 0xFF),
            half_at(block, 0) * (1.0f / kDivisor) * (2 * factor + 1)};
  }
};

// Of eight signs seven are stored, and the number of negative weights is even.
TW_INLINE uint32_t with_parity(uint32_t first, uint32_t second) {
  const uint32_t signs = first | second << 8;
  uint32_t parities = signs ^ signs << 4;
  parities ^= parities << 2;
  parities ^= parities << 1;
  return signs | (parities & 0x8080);
}

// From a word that has the signs of 32 columns below their factor.
TW_INLINE uint32_t signs_of(uint32_t mixed, int part) {
  return with_parity(field<7>(mixed, part % 2 * 2), field<7>(mixed, part % 2 * 2 + 1));
}

struct IQ2_XXS : Magnitudes<66, 8, 8> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const int start = 2 + part / 2 * 8;
    const uint32_t low = block.pair(start + part % 2 * 2), mixed = word_at(block, start + 4);
    return look_up(block, [&](int i) { return field<8>(low, i); }, signs_of(mixed, part), mixed >> 28);
  }
};

struct IQ2_XS : Magnitudes<74, 8, 8> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const auto mixed = [&](int i) { return block.pair(2 + 4 * part + 2 * i); };
    const auto index = [&](int i) { return mixed(i) & 511; };
    return look_up(block, index, with_parity(mixed(0) >> 9, mixed(1) >> 9),
                   field<4>(block.byte(66 + part / 2), part % 2));
  }
};

struct IQ2_S : Magnitudes<82, 8, 8> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const uint32_t low = block.pair(2 + 2 * part), high = block.byte(66 + part / 2);
    const auto index = [&](int i) { return field<8>(low, i) | field<2>(high, part % 2 * 2 + i) << 8; };
    return look_up(block, index, block.pair(34 + 2 * part), field<4>(block.byte(74 + part / 2), part % 2));
  }
};

struct IQ3_XXS : Magnitudes<98, 4, 4> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const uint32_t mixed = word_at(block, 66 + part / 2 * 4);
    const auto index = [&](int i) { return block.byte(2 + 4 * part + i); };
    return look_up(block, index, signs_of(mixed, part), mixed >> 28);
  }
};

struct IQ3_S : Magnitudes<110, 4, 1> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const uint32_t high = block.byte(66 + part / 2);
    const auto index = [&](int i) {
      return block.byte(2 + 4 * part + i) | field<1>(high, part % 2 * 4 + i) << 8;
    };
    return look_up(block, index, block.pair(74 + 2 * part),
                   field<4>(block.byte(106 + part / 4), part / 2 % 2));
  }
};

struct IQ4_NL : BlockLayout<32, 18, 128> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    return {block.levels(fields<4>(block.columns(2), part)) ^ in_each_byte(kZero), half_at(block, 0)};
  }
};

struct IQ4_XS : BlockLayout<256, 136, 128> {
  template <typename Reader>
  static TW_INLINE CodesOf<Reader> decode(const Reader& block, int part) {
    const int group = part / 2;
    const int factor = field<4>(block.byte(4 + group / 2), group % 2) | field<2>(block.pair(2), group) << 4;
    return {block.levels(fields<4>(block.columns(8 + 16 * group), part % 2)) ^ in_each_byte(kZero),
            half_at(block, 0) * (factor - 32)};
  }
};

}  // namespace truewarp::gguf
