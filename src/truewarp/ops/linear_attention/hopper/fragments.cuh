// A warpgroup's matrices in registers, with a state's rows down and, but for the state, tokens across.
#pragma once

#include "problem.cuh"
#include "truewarp/hopper/wgmma.cuh"

namespace truewarp::linear_attention {

constexpr int kSums = kSide * kSide / kWarpgroupSize, kSteps = kSide / kMmaDepth;

// The left operand of a product, in 16 bits.
template <int kDepth>
using Operand = uint32_t[kDepth / kMmaDepth][4];

// Where this thread's accumulator `index` lies.
__device__ __forceinline__ int row_of(int index) {
  return threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 + index / 2 % 2 * 8;
}
__device__ __forceinline__ int column_of(int index) {
  return index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2;
}

template <typename T, int kCount, typename Value>
__device__ __forceinline__ void round_each(uint32_t (&operand)[kCount][4], Value value) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) operand[i / 4][i % 4] = round_pair<T>(value(2 * i), value(2 * i + 1));
}

template <typename T>
__device__ __forceinline__ float element(const Operand<kSide>& operand, int index) {
  Pack<T> pack;
  memcpy(&pack, operand[index / kPackSize], sizeof(pack));
  return widen(pack)[index % kPackSize];
}

// Describes the columns of `tiles` that one step of a product sums over.
__device__ __forceinline__ uint64_t columns_at(const Tile* tiles, int step) {
  return advance_tile(describe_tile(shared_address(tiles)), step / kSteps * kTileBytes + step % kSteps * 32);
}

// Starts sums = left @ right.T, plus the old sums if `accumulate`.
template <typename T, int kCount>
__device__ __forceinline__ void start_product(float (&sums)[kSums], const uint32_t (&left)[kCount][4],
                                              const Tile* right, bool accumulate) {
  if (accumulate) pin(sums);
  begin_products();
#pragma unroll
  for (int step = 0; step < kCount; ++step)
    multiply<T>(sums, left[step], columns_at(right, step), accumulate || step > 0);
  commit_products();
}

// Waits for `sums`, after whose product `kLater` others were started.
template <int kLater, int kCount>
__device__ __forceinline__ void finish_product(float (&sums)[kCount]) {
  await_products<kLater>();
  pin(sums);
}

// A warp's rows are 16 columns of a tile, which no other warp touches.
__device__ __forceinline__ uint32_t transposed_address(const Tile& tile, int step) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  return shared_address(&tile) + step * kMmaDepth * kSwizzleBytes +
         swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
}

__device__ __forceinline__ void load_transposed(Operand<kSide>& operand, const Tile& tile) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    uint32_t (&words)[4] = operand[step];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(transposed_address(tile, step))
                 : "memory");
  }
}

__device__ __forceinline__ void store_transposed(Tile& tile, const Operand<kSide>& operand) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t (&words)[4] = operand[step];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(transposed_address(tile, step)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                   "r"(words[3])
                 : "memory");
  }
}

__device__ __forceinline__ void store_tile(Tile& tile, const Operand<kSide>& operand) {
  const int lane = threadIdx.x % kWarpSize, row = threadIdx.x / kWarpSize * 16 + lane % 16;
#pragma unroll
  for (int step = 0; step < kSteps; ++step)
    store_matrices(shared_address(&tile) + swizzled(row, 2 * step + lane / 16), operand[step]);
}

// Lets the warpgroup's products read what its threads have stored.
__device__ __forceinline__ void share_tiles() {
  publish_shared_memory();
  sync_threads(1, kWarpgroupSize);
}

}  // namespace truewarp::linear_attention
