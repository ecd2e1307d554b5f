// Hopper's matrix product. Persistent blocks walk over the output's tiles. In each, the last warp keeps a
// ring of stages filled, and one or two warpgroups multiply them, 64 rows of x each.
//
// Every element is one chain of wgmma steps from the first of K to the last. Its bits depend on neither
// the instruction's width nor its place in the tile, so all plans agree, and so does the Triton kernel.
#pragma once

#include <iterator>

#include "epilogue.cuh"

namespace truewarp::gemm {

// Two blocks that share an operand take turns to load it for both.
template <bool kShared>
__device__ __forceinline__ void load_operand(int step, uint32_t target, const CUtensorMap& map, int4 at,
                                             hopper::Barrier& full) {
  constexpr uint16_t kBothBlocks = 0b11;
  if constexpr (!kShared) {
    hopper::load_box(target, map, at, full);
  } else if (step % 2 == blockIdx.x % 2) {
    hopper::multicast_box(target, map, at, full, kBothBlocks);
  }
}

// The sharing is fixed at compile time because a small tile's step lasts little longer than this loop's.
template <bool kSharesWeights, bool kSharesX, int kWidth, int kChunks>
__device__ __forceinline__ void load_tiles(const Product& product, Ring<kWidth, kChunks>& ring, Walk& walk) {
  await_inputs();
  // Any earlier, and a whole chain of products would start, and prefetch, at once.
  admit_next_kernel();
  do {
    const Corner corner = walk.corner();
#pragma unroll 1
    for (int step = 0; step < product.plan.steps; ++step, ring.advance()) {
      const int chunk = step * kChunks;
      ring.await_empty();
      ring.full().arrive_expecting(ring.stage_bytes());
      load_operand<kSharesWeights>(step, ring.weights(), product.weight, {0, corner.column, 0, chunk},
                                   ring.full());
      load_operand<kSharesX>(step, ring.x(), product.x, {0, corner.row, 0, chunk}, ring.full());
    }
  } while (walk.advance());

  if constexpr (kSharesWeights || kSharesX) {
    // A block must outlive the other's arrivals at its barriers.
#pragma unroll 1
    for (int stage = 0; stage < product.plan.stages; ++stage, ring.advance()) ring.await_empty();
  }
}

// Each row is one request. A box's prefetch would hold up the loads behind it as long as a load does.
template <int kWidth>
__device__ __forceinline__ void prefetch_weights(const Product& product, Corner corner) {
  const Prefetch& prefetch = product.prefetch;
  if (prefetch.row_bytes == 0 || corner.row > 0) return;
#pragma unroll 1
  for (int row = threadIdx.x; row < kWidth; row += product.plan.warps * kWarpSize) {
    const int half = row >= product.plan.out_width;
    const int column = corner.column + row - half * product.plan.out_width;
    if (column >= product.out.columns) continue;
    hopper::prefetch_bytes(prefetch.weights + (half * product.out.columns + column) * prefetch.row_stride,
                           prefetch.row_bytes);
  }
}

// wgmma always reads 64 rows of x. In a lower tile the rest is whatever follows in shared memory, which
// reaches only sums that are never stored.
template <typename T, int kWidth, int kChunks>
__device__ __forceinline__ void multiply_tile(const Plan& plan, Ring<kWidth, kChunks>& ring, int warpgroup,
                                              float (&sums)[kWidth / 2]) {
  const int lane = threadIdx.x % kWarpSize;
  const bool releases = lane < plan.cluster;
  const uint32_t x_chunk_bytes = plan.height * kChunkBytes;
  uint32_t previous = 0;
#pragma unroll 1
  for (int step = 0; step < plan.steps; ++step, ring.advance()) {
    const uint64_t x = hopper::describe_tile(ring.x() + warpgroup * kWarpgroupRows * kChunkBytes);
    const uint64_t weights = hopper::describe_tile(ring.weights());
    ring.await_full();
    hopper::begin_products();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int k = 0; k < kChunk; k += hopper::kMmaDepth) {
        hopper::multiply<T>(sums, hopper::advance_tile(x, chunk * x_chunk_bytes + k * sizeof(T)),
                            hopper::advance_tile(weights, chunk * kWidth * kChunkBytes + k * sizeof(T)),
                            step > 0 || chunk > 0 || k > 0);
      }
    }
    hopper::commit_products();
    // With this stage's products queued, the wait for the stage before leaves the tensor cores busy.
    hopper::await_products<1>();
    if (releases && step > 0) ring.empty(previous).arrive_in(lane);
    previous = ring.stage();
  }
  hopper::await_products<0>();
  hopper::pin(sums);
  if (releases) ring.empty(previous).arrive_in(lane);
}

constexpr int kMaxBlockThreads = 2 * hopper::kWarpgroupSize + kWarpSize;

// The whole work of a block. Each warp calls `epilogue_at(corner)` before it multiplies its part of a tile,
// which lets loads hide behind the products, and afterwards calls the result as it would `finish`.
template <typename T, int kWidth, int kChunks, typename Epilogues>
__device__ __forceinline__ void compute_tiles(const Product& product, Epilogues epilogue_at) {
  extern __shared__ __align__(hopper::kTileAlignment) unsigned char shared[];
  const Plan& plan = product.plan;
  const int warp = hopper::uniform(threadIdx.x / kWarpSize);
  const bool loads = warp == plan.warps;
  Ring<kWidth, kChunks> ring(plan, shared);
  if (hopper::elected()) {
    if (loads) {
      hopper::prefetch_map(product.weight);
      hopper::prefetch_map(product.x);
      if (plan.room_bytes) hopper::prefetch_map(product.out_slices);
    } else {
      ring.initialize(plan, warp);
    }
  }
  Walk walk(product);
  __syncthreads();
  if (plan.cluster > 1) hopper::await_cluster_barriers();

  if (loads) {
    if (!hopper::elected()) return;
    if (plan.cluster_down > 1) return load_tiles<true, false>(product, ring, walk);
    if (plan.cluster_across > 1) return load_tiles<false, true>(product, ring, walk);
    return load_tiles<false, false>(product, ring, walk);
  }

  prefetch_weights<kWidth>(product, walk.corner());
  const uint32_t room = hopper::shared_address(shared) + plan.rooms_offset + warp * plan.room_bytes;
  const int first_row = warp * kWarpRows;
  await_inputs();
  do {
    const auto epilogue = epilogue_at(Corner{walk.corner().row + first_row, walk.corner().column});
    float sums[kWidth / 2];
    multiply_tile<T>(plan, ring, first_row / kWarpgroupRows, sums);
    if (plan.rooms_are_in_ring) hopper::sync_threads(1, plan.warps * kWarpSize);
    const Corner corner{walk.corner().row + first_row, walk.corner().column};
    if (first_row < plan.height && corner.row < product.out.rows) epilogue(corner, room, sums);
  } while (walk.advance());
  // The copy engine must have read the room before the block gives it up.
  if (threadIdx.x % kWarpSize == 0) hopper::await_stores<0>();
}

template <typename T, int kWidth, int kChunks>
__global__ void __launch_bounds__(kMaxBlockThreads, 1)
    linear_kernel(const __grid_constant__ Product product) {
  const auto store = [&](Corner corner, uint32_t room, float (&sums)[kWidth / 2]) {
    finish<T, kWidth>(product, corner, room, sums);
  };
  compute_tiles<T, kWidth, kChunks>(product, [&](Corner) { return store; });
}

template <typename T, size_t kIndex = 0>
Kernel kernel_for(StageShape wanted) {
  if constexpr (kIndex == std::size(kStageShapes)) {
    return nullptr;
  } else {
    constexpr StageShape kShape = kStageShapes[kIndex];
    if (wanted.width != kShape.width || wanted.chunks != kShape.chunks)
      return kernel_for<T, kIndex + 1>(wanted);
    return linear_kernel<T, kShape.width, kShape.chunks>;
  }
}

}  // namespace truewarp::gemm
