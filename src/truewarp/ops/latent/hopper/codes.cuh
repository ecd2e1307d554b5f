// How a warp turns the codes of its 16 keys into its part of a tile, in place and with the bits of
// `dequantize`.
//
// The codes arrive in the second half of that part, in chunks of 8 keys by 64 channels that are in the order
// of the tile's slabs. A slab then overwrites only chunks that have been read.
#pragma once

#include "../../quantization/codes.cuh"
#include "problem.cuh"

namespace truewarp::hopper::latent {

constexpr int kChunkBytes = kSlabBytes / 2;

template <int kSlabs>
constexpr int kWarpBytes = kWarpRows * kSlabs * kSwizzleBytes;

// Decodes the low or the high two of a word's four codes.
template <Format kFormat>
__device__ __forceinline__ float2 decode_pair(uint32_t word, int pair) {
  if constexpr (kFormat == Format::kFp8) {
    return quantization::from_e4m3(word >> 16 * pair);
  } else {
    // The low byte of 2^23's mantissa counts in ones. This is four times as quick as a conversion.
    const auto value = [&](int byte) {
      return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4B000000u, 0x7440 + byte)) - (0x1p23f + 128);
    };
    return {value(2 * pair), value(2 * pair + 1)};
  }
}

// Lane l has the `scales` of key l % 16: the low lanes those of the first slabs, and the high lanes the rest.
template <typename T, Format kFormat, int kSlabs, int kScales>
__device__ __forceinline__ void expand_codes(char* part, const float (&scales)[kScales]) {
  const uint4* chunks = reinterpret_cast<const uint4*>(part + kWarpBytes<kSlabs> / 2) + lane();
  const uint32_t place = swizzled(lane() / 4, lane() % 4 * 2);
  uint4 next = *chunks;
#pragma unroll 1
  for (int band = 0; band < 2; ++band) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int chunk = band * kSlabs + slab;
      const uint4 codes = next;
      const float scale =
          __shfl_sync(kWholeWarp, scales[slab % kScales], slab / kScales * kWarpRows + 8 * band + lane() / 4);
      __syncwarp();
      if (chunk + 1 < 2 * kSlabs) next = chunks[(chunk + 1) * kWarpSize];
      const auto expand = [&](uint32_t first, uint32_t second, uint32_t target) {
        const auto pair = [&](uint32_t word, int index) {
          const float2 values = decode_pair<kFormat>(word, index);
          return round_pair<T>(values.x * scale, values.y * scale);
        };
        *reinterpret_cast<uint4*>(part + chunk * kSlabBytes + target) = {pair(first, 0), pair(first, 1),
                                                                         pair(second, 0), pair(second, 1)};
      };
      expand(codes.x, codes.y, place);
      expand(codes.z, codes.w, place ^ kVectorBytes);
    }
  }
}

}  // namespace truewarp::hopper::latent
