// Takes a tile's sums to the output. They are transposed, with the weights' rows down, so they go through
// shared memory, where a cluster's blocks can also reach each other's segments.
#pragma once

#include "../activation/activate.cuh"
#include "problem.cuh"

namespace truewarp::weight_only {

// The padding keeps a warp's stores in different banks.
TW_INLINE constexpr int sums_pitch(int warps) { return warps * kWarpRows + 4; }
constexpr int sums_bytes(int warps, int width) { return width * sums_pitch(warps) * sizeof(float); }

// Adds up the eight sums at `own` in each of the cluster's blocks, in order.
__device__ __forceinline__ Floats fold(float* own, int split) {
  constexpr int kInFlight = 4;
  Floats total = {};
#pragma unroll 1
  for (int first = 0; first < split; first += kInFlight) {
    Pack<float> parts[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < split) parts[i] = load_whole(Cluster::in_block(first + i, own));
    }
#pragma unroll
    for (const Pack<float>& part : parts) {
      const Floats sums = widen(part);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) total[i] += sums[i];
    }
  }
  return total;
}

// Every thread of the cluster calls this once nothing is on its way to `shared` any more. `totals` are laid
// out as the accumulators of a matrix instruction.
template <typename T, int kTotals>
__device__ __forceinline__ void finish(const Problem<T>& problem, const Tile& tile, float* shared,
                                       const float (&totals)[kTotals]) {
  const int lane = threadIdx.x % kWarpSize, pitch = sums_pitch(blockDim.x / kWarpSize);
  float* corner = shared + lane % 4 * 2 * pitch + threadIdx.x / kWarpSize * kWarpRows + lane / 4;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTotals; ++i) corner[(i / 4 * 8 + i % 2) * pitch + i / 2 % 2 * 8] = totals[i];
  Cluster::sync();

  const unsigned packs = problem.tile_columns / kPackSize;
  const unsigned count = (tile.end_row - tile.first_row) * packs;
  const unsigned warp = threadIdx.x / kWarpSize * problem.split + Cluster::rank();
#pragma unroll 1
  for (unsigned item = warp * kWarpSize + lane; item < count; item += blockDim.x * problem.split) {
    const int row = item / packs, inner = item % packs * kPackSize, column = tile.first_column + inner;
    if (column >= problem.columns) continue;
    Floats results = {}, gates;
#pragma unroll 1
    for (int half = 0; half <= problem.gated; ++half) {
      gates = results;
      results = fold(shared + row * pitch + half * problem.tile_columns + inner, problem.split);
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
  if (problem.split > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
}

}  // namespace truewarp::weight_only
