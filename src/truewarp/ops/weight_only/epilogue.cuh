// Takes a tile's sums to the output. They are transposed, with the weights' rows down, so they go through
// shared memory, where a cluster's blocks can also reach each other's segments.
#pragma once

#include "../activation/activate.cuh"
#include "problem.cuh"

namespace truewarp::weight_only {

// Returns eight floats at a shared address of one of the cluster's blocks, or zeros if they are not `wanted`.
__device__ __forceinline__ Floats load_sums(uint32_t address, [[maybe_unused]] int block, bool wanted) {
#if __CUDA_ARCH__ >= 900
#define TW_SHARED "shared::cluster"
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(wanted ? block : 0));
#else
#define TW_SHARED "shared"
#endif
  Floats sums = {};
#pragma unroll
  for (int i = 0; i < kPackSize; i += 4) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld." TW_SHARED ".v4.f32 {%0, %1, %2, %3}, [%4]; }"
                 : "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
                 : "r"(address + 4 * i), "r"(int{wanted})
                 : "memory");
  }
#undef TW_SHARED
  return sums;
}

// Adds up, in order, the eight sums that the first crew has at `own` and those of all the others.
__device__ __forceinline__ Floats fold(const float* own, const Plan& plan, int crew_floats) {
  if (plan.parts == 1) return widen(load_whole(own));
  const uint32_t address = __cvta_generic_to_shared(own);
  Floats total = {};
#pragma unroll
  for (int part = 0, block = 0, crew = 0; part < kMaxSegments; ++part) {
    const Floats sums = load_sums(address + crew * crew_floats * sizeof(float), block, part < plan.parts);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) total[i] += sums[i];
    if (++crew == plan.crews) crew = 0, ++block;
  }
  return total;
}

// A barrier for the warps that multiply, in the whole cluster, which orders their shared memory.
__device__ __forceinline__ void sync_crews(int threads, [[maybe_unused]] int cluster) {
#if __CUDA_ARCH__ >= 900
  if (cluster > 1) {
#if CUDART_VERSION >= 12080
    // A fence on all memory would take as long as a trip to the L2 cache.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster; barrier.cluster.arrive.relaxed;" ::
                     : "memory");
#else
    asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
    asm volatile("barrier.cluster.wait;" ::: "memory");
    return;
  }
#endif
  asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory");
}

// Every warp that multiplies calls this, once nothing of its own is on its way to `shared`. Any other warp
// must end. `totals` are laid out as the accumulators of a matrix instruction.
template <typename T, int kTotals>
__device__ __forceinline__ void finish(const Problem<T>& problem, const Tile& tile, const Share& share,
                                       float* shared, const float (&totals)[kTotals]) {
  const Plan& plan = problem.plan;
  const int lane = threadIdx.x % kWarpSize, threads = plan.warps() * kWarpSize;
  const int pitch = plan.sums_pitch(), crew_floats = 2 * kTotals * pitch;
  float* upper = shared + share.crew * crew_floats + lane % 4 * 2 * pitch + 8 * share.member + lane / 4;
  float* lower = upper + 8 * plan.members;
  sync_crews(threads, 1);
#pragma unroll
  for (int i = 0; i < kTotals; ++i) (i / 2 % 2 ? lower : upper)[(i / 4 * 8 + i % 2) * pitch] = totals[i];
  sync_crews(threads, plan.cluster);

  const int packs = problem.tile_columns / kPackSize, count = (tile.end_row - tile.first_row) * packs;
  const int first_item = (share.warp * plan.cluster + Cluster::rank()) * kWarpSize + lane;
#pragma unroll 1
  for (int item = first_item; item < count; item += threads * plan.cluster) {
    const int row = item / problem.by_packs, inner = (item - row * packs) * kPackSize;
    const int column = tile.first_column + inner;
    if (column >= problem.columns) continue;
    Floats results = {}, gates;
#pragma unroll 1
    for (int half = 0; half <= problem.gated; ++half) {
      gates = results;
      results = fold(shared + row * pitch + half * problem.tile_columns + inner, plan, crew_floats);
      Floats biases = {};
      if (problem.bias.data)
        biases = widen(load(problem.bias.slice(half * problem.columns, problem.columns), column));
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) results[i] = fmaf(results[i], problem.sum_scale, biases[i]);
    }
    if (problem.gated) {
      // The halves are first rounded, as they would be on their way through memory to `gated_activation`.
      gates = widen(round_to<T>(gates)), results = widen(round_to<T>(results));
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) results[i] *= activate<Kind::kSilu, T>(gates[i]);
    }
    if (problem.fp32_out) {
      store(problem.fp32_out[tile.first_row + row], column, round_to<float>(results));
    } else {
      store(problem.out[tile.first_row + row], column, round_to<T>(results));
    }
  }
#if __CUDA_ARCH__ >= 900
  // A block's shared memory must outlast the others' reads, whose values have arrived by now.
  if (plan.cluster > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

}  // namespace truewarp::weight_only
