// The loading warpgroup. One warp copies the codes, one each operand's group scales, and one the terms.
#pragma once

#include "../../gemm/hopper/kernel.cuh"
#include "arguments.cuh"

namespace truewarp::scaled_gemm {

template <int kChunks>
__device__ __forceinline__ void load_chunks(uint32_t target, uint32_t chunk_bytes, const CUtensorMap& map,
                                            int step, int row, int expert, bool shared,
                                            hopper::Barrier& full) {
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk, target += chunk_bytes) {
    const int4 at{(step * kChunks + chunk) * gemm::kChunk, row, 0, expert};
    shared ? gemm::load_operand<true>(step, target, map, at, full)
           : gemm::load_operand<false>(step, target, map, at, full);
  }
}

template <int kWidth, int kChunks>
__device__ __forceinline__ void load_codes(const Arguments& arguments, Ring<kWidth, kChunks>& ring) {
  const gemm::Product& product = arguments.product;
  const Plan& plan = product.plan;
  for (Tiles tiles(arguments); tiles.advance();) {
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step, ring.advance()) {
      ring.await_empty();
      if (!hopper::elected()) continue;
      ring.full().arrive_expecting(ring.stage_bytes());
      load_chunks<kChunks>(ring.weights(), kWidth * kChunkBytes, product.weight, step, tiles.corner.column,
                           tiles.expert, plan.cluster_down > 1, ring.full());
      load_chunks<kChunks>(ring.x(), plan.height * kChunkBytes, product.x, step, tiles.corner.row, 0,
                           plan.cluster_across > 1, ring.full());
    }
  }
  if (plan.cluster == 1) return;
  // A block must outlive the other's arrivals at its barriers.
#pragma unroll 1
  for (int stage = 0; stage < plan.stages; ++stage, ring.advance()) ring.await_empty();
}

// Starts a copy of one scale, or writes zero if it is not `wanted`. Unlike the copy engine, it takes any
// strides.
__device__ __forceinline__ void copy_scale(float* target, const float* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(hopper::shared_address(target)),
               "l"(source), "r"(wanted ? 4 : 0)
               : "memory");
}

// Gives each stage a scale for each span, even if this operand's groups are longer.
template <Scaling kScaling, int kWidth, int kChunks>
__device__ __forceinline__ void load_scales(const Arguments& arguments, Ring<kWidth, kChunks>& ring,
                                            Reserved reserved, bool of_x) {
  constexpr int kColumnsApart = kScaling == Scaling::kByHalves ? kWidth / 2 : 1,
                kStep = kChunks * kChunkBytes;
  const Plan& plan = arguments.product.plan;
  const Blocks<float>& scales = of_x ? arguments.scales.x : arguments.scales.weight;
  const int count = of_x ? plan.height : kWidth / kColumnsApart;
  // Neighbouring lanes take neighbouring spans, as most scales lie in memory.
  const int lane = threadIdx.x % kWarpSize, span_shift = __ffs(kStep) - __ffs(arguments.recipe.span);
  const int span = lane & ((1 << span_shift) - 1);
  for (Tiles tiles(arguments); tiles.advance();) {
#pragma unroll 1
    for (int step = 0; step < plan.steps; ++step, ring.advance()) {
      const int k = step * kStep + span * arguments.recipe.span;
      const bool wanted = k < arguments.depth;
      const int64_t offset = scales.offset(wanted ? k : 0);
      float* target = of_x ? reserved.x_scales(ring.stage()) : reserved.weight_scales(ring.stage());
      ring.await_empty();
#pragma unroll 2
      for (int index = lane >> span_shift; index < count; index += kWarpSize >> span_shift) {
        const int row = of_x ? arguments.x_row(tiles.corner, index)
                             : arguments.weight_row(tiles.corner, index * kColumnsApart);
        copy_scale(target + span * count + index, scales.row(tiles.expert, row) + offset, wanted);
      }
      ring.full().expect_vectors();
      __syncwarp();
      if (lane == 0) ring.full().arrive();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ float bias_at(const Arguments& arguments, int row) {
  const void* bias = arguments.product.bias;
  const int64_t index = row * arguments.bias_stride;
  if (!bias) return 0;
  if (arguments.bias_type == Float::kFp32) return static_cast<const float*>(bias)[index];
  if (arguments.bias_type == Float::kFp16) return static_cast<const __half*>(bias)[index];
  return static_cast<const __nv_bfloat16*>(bias)[index];
}

// Fetches each column's last scale and its bias while the tile is still being multiplied.
template <int kWidth>
__device__ __forceinline__ void load_terms(const Arguments& arguments, Reserved reserved) {
  const Blocks<float>& scales = arguments.scales.weight;
  const int lane = threadIdx.x % kWarpSize;
  uint32_t parity = 0;
  for (Tiles tiles(arguments); tiles.advance(); parity ^= 1) {
    reserved.terms_empty().wait(parity ^ 1);
#pragma unroll 2
    for (int index = lane; index < kWidth; index += kWarpSize) {
      const int row = arguments.weight_row(tiles.corner, index);
      reserved.terms()[index] = {scales.has_groups() ? 1 : *scales.row(tiles.expert, row),
                                 bias_at(arguments, row)};
    }
    __syncwarp();
    if (lane == 0) reserved.terms_full().arrive();
  }
}

template <Scaling kScaling, int kWidth, int kChunks>
__device__ __forceinline__ void load_tiles(const Arguments& arguments, Ring<kWidth, kChunks>& ring,
                                           Reserved reserved, int warp) {
  const Recipe& recipe = arguments.recipe;
  await_inputs();
  if (warp == 0) {
    // Any earlier, and a whole chain of products would start, and prefetch, at once.
    admit_next_kernel();
    load_codes(arguments, ring);
  } else if (warp == 1) {
    if (recipe.has_terms) load_terms<kWidth>(arguments, reserved);
  } else if constexpr (kScaling != Scaling::kAtEnd) {
    const bool of_x = warp == 2;
    if (of_x ? recipe.x_has_groups : recipe.weight_has_groups)
      load_scales<kScaling>(arguments, ring, reserved, of_x);
  }
}

}  // namespace truewarp::scaled_gemm
