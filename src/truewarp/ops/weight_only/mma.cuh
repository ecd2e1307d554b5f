// A warp's own matrix instruction, mma.sync, on decoded weights. Its sums are those of wgmma, bit for bit.
#pragma once

#include "step.cuh"

namespace truewarp::weight_only {

#define TW_MMA(TYPE)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(x[0]), "r"(x[1]))

template <typename T>
__device__ __forceinline__ void multiply_eight_rows(float* sums, const uint32_t* weights, const uint32_t* x) {
  if constexpr (std::is_same_v<T, __half>) {
    TW_MMA("f16");
  } else {
    TW_MMA("bf16");
  }
}

#undef TW_MMA

// Adds one group's products to `sums`. Lane l gives the shared `address` of vector l / 8 of the group in row
// l % 8 of x, and the next eight rows are `stride` bytes on.
template <typename T, typename Decoder, int kSums>
__device__ __forceinline__ void multiply_group(Step<Decoder>& rows, int group, uint32_t address,
                                               uint32_t stride, float (&sums)[kSums]) {
  uint32_t first[4], second[4], x[4];
  rows.decode(group, first, second);
#pragma unroll
  for (int i = 0; i < kSums / 4; ++i) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(address + i * stride)
                 : "memory");
    multiply_eight_rows<T>(sums + 4 * i, first, x);
    multiply_eight_rows<T>(sums + 4 * i, second, x + 2);
  }
}

}  // namespace truewarp::weight_only
