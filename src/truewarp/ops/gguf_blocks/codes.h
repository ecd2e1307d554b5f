// What every format's decoder has in common. One source serves the CPU and the GPU.
//
// A block is decoded in parts of 16 columns, the fewest that any format gives a scale. A decoder works on
// `Word`s that hold a byte for each column, and its `Reader` decides which columns those are: all 16 on a
// CPU, and on a GPU the four that a lane gives the matrix instruction. A reader has:
//
//   byte(offset), pair(offset)   8 and 16 bits of the block, as a number
//   half(bits)                   an fp16 as a float
//   columns(offset)              a Word from the 16 bytes there
//   bits(mask)                   a Word of zeros and ones from 16 bits
//   entries<kWidth>(index)       a Word from the code book's entries `index(0)`, `index(1)`, ...
//   levels(word)                 each byte's entry in a code book of 16 single weights
#pragma once

#include "truewarp/tensors.h"

namespace truewarp::gguf {

constexpr int kPartColumns = 16;

// A weight is `scale * (code - kZero) + offset`, and the product is exact. No format has both of those terms.
template <typename Word>
struct Codes {
  Word codes;
  float scale;
  float offset = 0.0f;
};

template <typename Reader>
using CodesOf = Codes<typename Reader::Word>;

template <int kBlockColumns, int kBlockBytes, int kZeroCode = 0>
struct BlockLayout {
  static constexpr int kColumns = kBlockColumns, kBytes = kBlockBytes, kZero = kZeroCode;
  static constexpr int kParts = kColumns / kPartColumns;
};

TW_INLINE constexpr uint32_t in_each_byte(uint32_t value) { return value * 0x01010101u; }

// The `index`th run of `kWidth` bits of a number.
template <int kWidth>
TW_INLINE constexpr int field(uint32_t number, int index) {
  return number >> kWidth * index & (1u << kWidth) - 1;
}

// The same of each byte.
template <int kWidth, typename Word>
TW_INLINE Word fields(Word word, int index) {
  return word >> kWidth * index & in_each_byte((1u << kWidth) - 1);
}

template <typename Reader>
TW_INLINE float half_at(const Reader& block, int offset) {
  return block.half(block.pair(offset));
}

template <typename Reader>
TW_INLINE uint32_t word_at(const Reader& block, int offset) {
  return block.pair(offset) | block.pair(offset + 2) << 16;
}

}  // namespace truewarp::gguf
