// Hopper's matrix instruction. A warpgroup adds a 64x16 by 16xN product to accumulators in registers.
//
// Warp w holds rows 16w to 16w + 15. Lane l's accumulator i is at row l / 4 + 8 * (i / 2 % 2) of those,
// and column 8 * (i / 4) + 2 * (l % 4) + i % 2. Rounded in pairs, eight of them make an A operand.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace truewarp::hopper {

constexpr int kMmaDepth = 16;

// Describes a swizzled tile (see copies.cuh) from the shared `address` on. If the sum runs along its rows,
// the next step of 16 is 32 bytes on. If it runs down its columns, the next step is 16 rows on, and
// columns past the 64th lie in another tile `next_tile_bytes` away.
__device__ __forceinline__ uint64_t describe_tile(uint32_t address, uint32_t next_tile_bytes = 16,
                                                  uint32_t eight_rows_bytes = 1024) {
  constexpr uint32_t kSwizzle128 = 1u << 30;
  const uint32_t low = (address & 0x3FFFF) >> 4 | next_tile_bytes >> 4 << 16;
  return uint64_t{eight_rows_bytes >> 4 | kSwizzle128} << 32 | low;
}

__device__ __forceinline__ uint64_t advance_tile(uint64_t tile, uint32_t bytes) {
  return tile >> 32 << 32 | (static_cast<uint32_t>(tile) + (bytes >> 4));
}

template <typename T>
__device__ __forceinline__ uint32_t round_pair(float first, float second) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  }
  return word;
}

// Precedes products whose registers ordinary instructions have touched.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `kPending` committed groups are still running.
template <int kPending>
__device__ __forceinline__ void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler thinks that a product is over when it is issued. This keeps its own uses of the
// accumulators on their side of `begin_products` or `await_products`.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// `multiply<T>(sums, a, b, accumulate)` starts sums = a @ b.T, plus the old sums if `accumulate`. The
// width follows from the size of `sums`. `a` is a tile, or four registers. With registers,
// `multiply<T, true>` takes a @ b instead. PTX wants every register spelled out, hence the macros.

// clang-format off
#define TW_NAMES_8 "%0, %1, %2, %3"
#define TW_NAMES_16 TW_NAMES_8 ", %4, %5, %6, %7"
#define TW_NAMES_32 TW_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TW_NAMES_48 TW_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TW_NAMES_64 TW_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TW_NAMES_96 TW_NAMES_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TW_NAMES_128 TW_NAMES_96 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TW_NAMES_160 TW_NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define TW_NAMES_192 TW_NAMES_160 \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91" \
  ", %92, %93, %94, %95"
#define TW_NAMES_256 TW_NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107" \
  ", %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"

#define TW_SUMS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TW_SUMS_16(i) TW_SUMS_8(i), TW_SUMS_8(i + 4)
#define TW_SUMS_32(i) TW_SUMS_16(i), TW_SUMS_16(i + 8)
#define TW_SUMS_48(i) TW_SUMS_32(i), TW_SUMS_16(i + 16)
#define TW_SUMS_64(i) TW_SUMS_32(i), TW_SUMS_32(i + 16)
#define TW_SUMS_96(i) TW_SUMS_64(i), TW_SUMS_32(i + 32)
#define TW_SUMS_128(i) TW_SUMS_64(i), TW_SUMS_64(i + 32)
#define TW_SUMS_160(i) TW_SUMS_128(i), TW_SUMS_32(i + 64)
#define TW_SUMS_192(i) TW_SUMS_128(i), TW_SUMS_64(i + 64)
#define TW_SUMS_256(i) TW_SUMS_128(i), TW_SUMS_128(i + 64)

#define TW_WGMMA(N, TYPE, ACCUMULATE, OPERANDS, ...)                                                  \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;"                                  \
               "  wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                      \
               " {" TW_NAMES_##N "}, " OPERANDS "; }"                                                 \
               : TW_SUMS_##N(0) : "r"(int{accumulate}), __VA_ARGS__)

#define TW_WGMMA_OF_T(N, ...)                                                                         \
  if constexpr (std::is_same_v<T, __half>) TW_WGMMA(N, "f16", __VA_ARGS__);                           \
  else TW_WGMMA(N, "bf16", __VA_ARGS__)

// The arguments after N number the operands that follow the sums.
#define TW_MULTIPLY_TILES(N, ACCUMULATE, A, B)                                                        \
  template <typename T>                                                                               \
  __device__ __forceinline__ void multiply(float (&sums)[N / 2], uint64_t a, uint64_t b,              \
                                           bool accumulate) {                                         \
    TW_WGMMA_OF_T(N, ACCUMULATE, "%" #A ", %" #B ", p, 1, 1, 0, 0", "l"(a), "l"(b));                  \
  }

#define TW_MULTIPLY_REGISTERS(N, ACCUMULATE, A0, A1, A2, A3, B, DOWN)                                 \
  template <typename T, bool kDownColumns = false>                                                    \
  __device__ __forceinline__ void multiply(float (&sums)[N / 2], const uint32_t (&a)[4], uint64_t b,  \
                                           bool accumulate) {                                         \
    TW_WGMMA_OF_T(N, ACCUMULATE, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", p, 1, 1, %" #DOWN, \
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kDownColumns}));        \
  }

TW_MULTIPLY_TILES(16, 8, 9, 10)
TW_MULTIPLY_TILES(32, 16, 17, 18)
TW_MULTIPLY_TILES(48, 24, 25, 26)
TW_MULTIPLY_TILES(64, 32, 33, 34)
TW_MULTIPLY_TILES(96, 48, 49, 50)
TW_MULTIPLY_TILES(128, 64, 65, 66)
TW_MULTIPLY_TILES(160, 80, 81, 82)
TW_MULTIPLY_TILES(192, 96, 97, 98)
TW_MULTIPLY_TILES(256, 128, 129, 130)
TW_MULTIPLY_REGISTERS(64, 32, 33, 34, 35, 36, 37, 38)
TW_MULTIPLY_REGISTERS(128, 64, 65, 66, 67, 68, 69, 70)
// clang-format on

}  // namespace truewarp::hopper
