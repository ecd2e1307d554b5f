// A token's rank is one integer that orders tokens by a value, and equal values by lower id:
//
//     52                        21 20              0
//     [ the value, as ordered bits ][ inverted id   ]
#pragma once

#include <cstdint>

#include "truewarp/cuda/packs.cuh"

namespace truewarp {

constexpr int kIdBits = 21;
constexpr uint32_t kIdMask = (1u << kIdBits) - 1;

// `value` is not NaN. Adding zero turns -0 into +0, so that equal values have equal bits.
__device__ __forceinline__ uint64_t rank_of(float value, uint32_t id) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return uint64_t{bits >> 31 ? ~bits : bits | 0x80000000u} << kIdBits | (~id & kIdMask);
}

__device__ __forceinline__ float value_of(uint64_t rank) {
  const uint32_t ordered = rank >> kIdBits;
  return __uint_as_float(ordered >> 31 ? ordered & 0x7FFFFFFFu : ~ordered);
}

__device__ __forceinline__ int id_of(uint64_t rank) { return ~rank & kIdMask; }

}  // namespace truewarp
