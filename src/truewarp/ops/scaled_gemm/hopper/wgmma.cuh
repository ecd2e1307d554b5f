// Hopper's matrix instruction on 8-bit operands. It sums 32 products, which are 32 bytes as in 16 bits.
#pragma once

#include "truewarp/hopper/wgmma.cuh"

namespace truewarp::scaled_gemm {

constexpr int kMmaDepth = 32;

template <int kCount>
__device__ __forceinline__ void pin(int (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}
using hopper::pin;

// `multiply(sums, a, b, accumulate)` takes e4m3 into float sums, and int8 into int ones.

// clang-format off
#define TW_MULTIPLY_CODES(SUM, TYPES, SIGNS, N, ACCUMULATE, A, B)                                     \
  __device__ __forceinline__ void multiply(SUM (&sums)[N / 2], uint64_t a, uint64_t b,                \
                                           bool accumulate) {                                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;"                                \
                 "  wgmma.mma_async.sync.aligned.m64n" #N "k32." TYPES                                \
                 " {" TW_NAMES_##N "}, %" #A ", %" #B ", p" SIGNS "; }"                               \
                 : TW_SUMS_##N(0) : "r"(int{accumulate}), "l"(a), "l"(b));                            \
  }

#define TW_EVERY_WIDTH(...)                          \
  TW_MULTIPLY_CODES(__VA_ARGS__, 16, 8, 9, 10)       \
  TW_MULTIPLY_CODES(__VA_ARGS__, 32, 16, 17, 18)     \
  TW_MULTIPLY_CODES(__VA_ARGS__, 48, 24, 25, 26)     \
  TW_MULTIPLY_CODES(__VA_ARGS__, 64, 32, 33, 34)     \
  TW_MULTIPLY_CODES(__VA_ARGS__, 96, 48, 49, 50)     \
  TW_MULTIPLY_CODES(__VA_ARGS__, 128, 64, 65, 66)    \
  TW_MULTIPLY_CODES(__VA_ARGS__, 192, 96, 97, 98)    \
  TW_MULTIPLY_CODES(__VA_ARGS__, 256, 128, 129, 130)

TW_EVERY_WIDTH(float, "f32.e4m3.e4m3", ", 1, 1")

// Every list of sums is made of this one, which names the kind of register.
#pragma push_macro("TW_SUMS_8")
#undef TW_SUMS_8
#define TW_SUMS_8(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
TW_EVERY_WIDTH(int, "s32.s8.s8", "")
#pragma pop_macro("TW_SUMS_8")
// clang-format on

}  // namespace truewarp::scaled_gemm
