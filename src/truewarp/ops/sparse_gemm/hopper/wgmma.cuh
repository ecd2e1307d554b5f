// Hopper's sparse matrix instruction: 64 rows of weights by N rows of x, over 64 of K.
#pragma once

#include "truewarp/hopper/wgmma.cuh"

namespace truewarp::sparse_gemm {

// `multiply(sums, codes, places, x, accumulate)` is used as the dense one is. The arguments after N number
// the operands that follow the sums.
// clang-format off
#define TW_MULTIPLY_SPARSE(N, CODES, X, PLACES, ACCUMULATE)                                           \
  __device__ __forceinline__ void multiply(float (&sums)[N / 2], uint64_t codes, uint32_t places,     \
                                           uint64_t x, bool accumulate) {                             \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;"                                \
                 "  wgmma.mma_async.sp.sync.aligned.m64n" #N "k64.f32.e4m3.e4m3"                      \
                 " {" TW_NAMES_##N "}, %" #CODES ", %" #X ", %" #PLACES ", 0, p, 1, 1; }"             \
                 : TW_SUMS_##N(0) : "l"(codes), "l"(x), "r"(places), "r"(int{accumulate}));           \
  }

TW_MULTIPLY_SPARSE(16, 8, 9, 10, 11)
TW_MULTIPLY_SPARSE(32, 16, 17, 18, 19)
TW_MULTIPLY_SPARSE(64, 32, 33, 34, 35)
TW_MULTIPLY_SPARSE(128, 64, 65, 66, 67)
// clang-format on

}  // namespace truewarp::sparse_gemm
