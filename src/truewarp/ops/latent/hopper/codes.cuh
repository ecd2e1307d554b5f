// How a lane turns 16 codes of an 8-bit cache into two vectors of a tile, with the bits of `dequantize`.
//
// The codes are copied to the place of the first vector and their scale to that of the second. So they need
// no buffer and no register while they travel, and no lane waits for another.
#pragma once

#include "../../quantization/codes.cuh"
#include "problem.cuh"

namespace truewarp::hopper::latent {

// The place of this lane's first vector in a row's first slab.
template <int kTileWidth>
__device__ __forceinline__ uint32_t place_of_codes(int which) {
  return place_in_tile<kTileWidth>(own_row(which), lane() % 4 * 2);
}

__device__ __forceinline__ uint32_t second_vector(uint32_t first) { return first ^ uint32_t{kVectorBytes}; }

__device__ __forceinline__ void copy_scale(uint32_t target, const float* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(wanted ? 4 : 0)
               : "memory");
}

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

template <typename T, Format kFormat, int kSlabs>
__device__ __forceinline__ void expand_codes(uint16_t* tile) {
  char* bytes = reinterpret_cast<char*>(tile);
#pragma unroll 1
  for (int which = 0; which < 2; ++which) {
    const uint32_t place = place_of_codes<kSlabs * kSlabChannels>(which);
    char *const first = bytes + place, *const second = bytes + second_vector(place);
    uint4 next_codes = *reinterpret_cast<uint4*>(first);
    float next_scale = *reinterpret_cast<float*>(second);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint4 codes = next_codes;
      const float scale = next_scale;
      if (slab + 1 < kSlabs) {
        next_codes = *reinterpret_cast<uint4*>(first + (slab + 1) * kSlabBytes);
        next_scale = *reinterpret_cast<float*>(second + (slab + 1) * kSlabBytes);
      }
      const auto pair = [&](uint32_t word, int index) {
        const float2 values = decode_pair<kFormat>(word, index);
        return round_pair<T>(values.x * scale, values.y * scale);
      };
      *reinterpret_cast<uint4*>(first + slab * kSlabBytes) = {pair(codes.x, 0), pair(codes.x, 1),
                                                              pair(codes.y, 0), pair(codes.y, 1)};
      *reinterpret_cast<uint4*>(second + slab * kSlabBytes) = {pair(codes.z, 0), pair(codes.z, 1),
                                                               pair(codes.w, 0), pair(codes.w, 1)};
      asm volatile("" ::: "memory");
    }
  }
}

}  // namespace truewarp::hopper::latent
