// The GPU's reader of blocks. Four lanes share a part, each with the columns that the matrix instruction
// wants from it: 2q, 2q + 1, 2q + 8 and 2q + 9 for quarter q.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "codes.h"

namespace truewarp::gguf {

// It loads 16 bits at a time, because most formats' blocks are aligned no further.
struct QuarterReader {
  using Word = uint32_t;

  const uint8_t* block;
  const uint8_t* book;
  int quarter;

  __device__ uint32_t byte(int offset) const { return block[offset]; }
  __device__ uint32_t pair(int offset) const { return *reinterpret_cast<const uint16_t*>(block + offset); }
  __device__ static float half(uint32_t bits) { return __half2float(__ushort_as_half(bits)); }

  __device__ Word columns(int offset) const {
    return join(pair(offset + 2 * quarter), pair(offset + 2 * quarter + 8));
  }

  // The product puts a copy of each pair of bits seven places up, and so the higher one at a byte's foot.
  __device__ Word bits(uint32_t mask) const {
    return (__byte_perm(mask >> 2 * quarter, 0, 0x4140) & 0x00030003u) * 0x81u & in_each_byte(1);
  }

  template <int kWidth, typename Index>
  __device__ Word entries(Index index) const {
    const auto two = [&](int first) {
      const uint32_t column = 2 * quarter & 7;
      const uint32_t place = index(first / kWidth + column / kWidth) * kWidth + column % kWidth;
      return __ldg(reinterpret_cast<const uint16_t*>(book + place));
    };
    return join(two(0), two(8));
  }

  // A byte permutation picks among eight, so each half of the book is tried and the top bit chooses.
  __device__ Word levels(Word indices) const {
    const uint4 all = __ldg(reinterpret_cast<const uint4*>(book));
    const uint32_t nibbles = __byte_perm(indices | indices >> 4, 0, 0x4420);
    return __byte_perm(__byte_perm(all.x, all.y, nibbles & 0x7777),
                       __byte_perm(all.z, all.w, nibbles & 0x7777), 0x3210 | (nibbles & 0x8888) >> 1);
  }

  __device__ static Word join(uint32_t low, uint32_t high) { return low + (high << 16); }
};

// A lane's four weights of a part, exactly as the reference has them. A code becomes a float by taking the
// place of a byte in the mantissa of a power of two, since a conversion instruction is slower.
template <typename Format>
__device__ __forceinline__ float4 weights_of(const QuarterReader& block, int part) {
  const Codes<uint32_t> found = Format::decode(block, part);
  // For a centred format, the smallest such power keeps `origin * scale` exact, which saves a subtraction.
  constexpr bool kWide = Format::kZero == 128;
  constexpr float kOrigin = (kWide ? 0x1p15f : 0x1p7f) + Format::kZero;
  const auto weight = [&](int index) {
    const float code = __uint_as_float(kWide ? __byte_perm(found.codes, 0x47000000u, 0x7404 | index << 4)
                                             : __byte_perm(found.codes, 0x43000000u, 0x7044 | index << 8));
    return Format::kZero ? fmaf(code, found.scale, -kOrigin * found.scale)
                         : fmaf(code - kOrigin, found.scale, found.offset);
  };
  return make_float4(weight(0), weight(1), weight(2), weight(3));
}

template <typename T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&bits, &pair, sizeof(bits));
  } else {
    const __nv_bfloat162 pair = __float22bfloat162_rn(make_float2(low, high));
    memcpy(&bits, &pair, sizeof(bits));
  }
  return bits;
}

}  // namespace truewarp::gguf
