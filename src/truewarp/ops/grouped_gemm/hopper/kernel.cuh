// Hopper's grouped product. It is the dense kernel's ring, products and stores, and so has its bits. Only
// the tiles differ: each lies within one expert's rows, and reads that expert's weights.
#pragma once

#include "../../gemm/hopper/kernel.cuh"
#include "truewarp/cuda/groups.cuh"

namespace truewarp::gemm {

struct GroupedProduct {
  // Its map of the weights has the experts as a fifth dimension.
  Product product;
  Groups groups;
  int64_t expert_bytes;
  hopper::Reuse weight_reuse;
};

// Like the dense kernel's, a tile that would cross an edge of the output overlaps its neighbour instead.
__device__ __forceinline__ Corner corner_of(const Plan& plan, GroupTile tile) {
  const int across = tile.across * plan.cluster + (blockIdx.x & (plan.cluster - 1));
  return {min(tile.first_row, plan.last_row), min(across * plan.out_width, plan.last_column), tile.first_row,
          tile.end_row};
}

__device__ __forceinline__ int first_tile(const Plan& plan) { return blockIdx.x >> (plan.cluster - 1); }

__device__ __forceinline__ void load_expert_box(uint32_t target, const GroupedProduct& grouped, int expert,
                                                int column, int chunk, hopper::Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %2, 0, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(&grouped.product.weight), "r"(column), "r"(chunk), "r"(expert), "r"(full.address()),
      "l"(static_cast<uint64_t>(grouped.weight_reuse))
      : "memory");
}

// The whole warp finds each tile, and one lane loads it.
template <bool kSharesX, int kWidth, int kChunks>
__device__ __forceinline__ void load_expert_tiles(const GroupedProduct& grouped,
                                                  Ring<kWidth, kChunks>& ring) {
  const Plan& plan = grouped.product.plan;
  await_inputs();
  admit_next_kernel();
  GroupWalk walk(grouped.groups);
  for (int number = first_tile(plan); const GroupTile tile = walk.find(number); number += plan.clusters) {
    const Corner corner = corner_of(plan, tile);
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step, ring.advance()) {
      ring.await_empty();
      if (hopper::elected()) {
        ring.full().arrive_expecting(ring.stage_bytes());
        load_expert_box(ring.weights(), grouped, tile.expert, corner.column, step * kChunks, ring.full());
        load_operand<kSharesX>(step, ring.x(), grouped.product.x, {0, corner.row, 0, step * kChunks},
                               ring.full());
      }
    }
  }
  if constexpr (kSharesX) {
    // A block must outlive the other's arrivals at its barriers.
#pragma unroll 1
    for (int stage = 0; stage < plan.stages; ++stage, ring.advance()) ring.await_empty();
  }
}

// Keeps the memory busy while the kernel before ends. The offsets may not be written yet, so this guesses
// that each expert has one tile of rows. Where it is wrong, another block mostly wants the same weights.
template <int kWidth>
__device__ __forceinline__ void prefetch_experts(const GroupedProduct& grouped) {
  const Product& product = grouped.product;
  const int expert = blockIdx.x / grouped.groups.by_tiles_across;
  if (product.prefetch.row_bytes == 0 || expert >= grouped.groups.experts) return;
  const int column = blockIdx.x % grouped.groups.by_tiles_across * product.plan.out_width;
  const Prefetch& prefetch = product.prefetch;
#pragma unroll 1
  for (int row = threadIdx.x; row < kWidth; row += product.plan.warps * kWarpSize) {
    const int half = row >= product.plan.out_width, own = column + row - half * product.plan.out_width;
    if (own >= product.out.columns) continue;
    const int64_t start = (half * product.out.columns + own) * prefetch.row_stride;
    hopper::prefetch_bytes(prefetch.weights + expert * grouped.expert_bytes + start, prefetch.row_bytes);
  }
}

// For a warpgroup that has none of a tile's rows.
template <int kWidth, int kChunks>
__device__ __forceinline__ void skip_tile(const Plan& plan, Ring<kWidth, kChunks>& ring) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step, ring.advance()) {
    ring.await_full();
    __syncwarp();
    if (lane < plan.cluster) ring.empty(ring.stage()).arrive_in(lane);
  }
}

template <typename T, int kWidth, int kChunks>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    grouped_linear_kernel(const __grid_constant__ GroupedProduct grouped) {
  extern __shared__ __align__(hopper::kTileAlignment) unsigned char shared[];
  const Product& product = grouped.product;
  const Plan& plan = product.plan;
  const int warp = hopper::uniform(threadIdx.x / kWarpSize);
  const bool loads = warp == plan.warps;
  Ring<kWidth, kChunks> ring(plan, shared);
  if (hopper::elected()) {
    if (loads) {
      hopper::prefetch_map(product.weight);
      hopper::prefetch_map(product.x);
    } else {
      ring.initialize(plan, warp);
    }
  }
  __syncthreads();
  if (plan.cluster > 1) hopper::await_cluster_barriers();
  if (loads) {
    if (plan.cluster > 1) return load_expert_tiles<true>(grouped, ring);
    return load_expert_tiles<false>(grouped, ring);
  }

  prefetch_experts<kWidth>(grouped);
  const uint32_t room = hopper::shared_address(shared) + plan.rooms_offset + warp * plan.room_bytes;
  const int warpgroup = warp * kWarpRows / kWarpgroupRows;
  await_inputs();
  GroupWalk walk(grouped.groups);
  for (int number = first_tile(plan); const GroupTile tile = walk.find(number); number += plan.clusters) {
    Corner corner = corner_of(plan, tile);
    // If this branch rejoins before the stores, the assembler makes each product wait for the one before.
    if (hopper::uniform(corner.row + warpgroup * kWarpgroupRows >= tile.end_row)) {
      skip_tile(plan, ring);
      continue;
    }
    float sums[kWidth / 2];
    multiply_tile<T>(plan, ring, warpgroup, sums);
    corner.row += warp * kWarpRows;
    if (corner.row < tile.end_row) finish<T, kWidth>(product, corner, room, sums);
  }
  // The copy engine must have read the room before the block gives it up.
  if (threadIdx.x % kWarpSize == 0) hopper::await_stores<0>();
}

}  // namespace truewarp::gemm
