// Attention on Hopper: one persistent kernel for prefill and decode, packed and paged.
#pragma once

#include "consumer.cuh"
#include "producer.cuh"

namespace truewarp::hopper {

// A short decode is mostly a chain of dependent loads. This shortens the first two.
__device__ __forceinline__ void prefetch_indices(const Problem& problem) {
  if (problem.requests == 0) return;
  const uint32_t request = blockIdx.x % problem.requests;
  const uint32_t column = (blockIdx.x / problem.requests * kWarpSize + threadIdx.x) * 8;
  prefetch_sector(problem.query_offsets.address(request));
  prefetch_sector(problem.key_extents.address(request));
  if (problem.page_size && int64_t{column} * problem.page_size < problem.key_capacity)
    prefetch_sector(problem.page_table.address(request, column));
}

// A tile is full once `fillers` threads have arrived.
template <typename S>
__device__ __forceinline__ void prepare_block(const Problem& problem, Shared<S>& shared,
                                              int fillers = kWarpSize) {
  admit_next_kernel();
  if (threadIdx.x < kWarpSize) prefetch_indices(problem);
  if (threadIdx.x == kWarpSize) {
    for (Operand operand : {kKeys, kValues}) {
      if (problem.box_keys) prefetch_map(problem.maps[operand]);
      for (int stage = 0; stage < S::kStages; ++stage) {
        shared.full[operand][stage].initialize(fillers);
        shared.empty[operand][stage].initialize(S::kConsumerWarps);
      }
    }
    shared.work_found.initialize(kWarpSize);
    shared.work_wanted.initialize(2 * kWarpSize);
    shared.queries_full.initialize(kQueryWarps * kWarpSize);
    shared.queries_empty.initialize(S::kConsumerWarps * kWarpSize);
    publish_barriers();
  }
  __syncthreads();
  await_inputs();
}

template <typename T, typename S>
__global__ void __launch_bounds__(S::kThreads, 1) attend(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(kTileAlignment) unsigned char memory[];
  Shared<S>& shared = *reinterpret_cast<Shared<S>*>(memory);
  prepare_block<S>(problem, shared);

  if (uniform(threadIdx.x / kWarpgroupSize) == 0) {
    if (S::kWide) shrink_registers<40>();
    const int warp = uniform(threadIdx.x / kWarpSize);
    if (warp < kQueryWarps) {
      bring_queries<S>(problem, shared, warp);
    } else {
      TileLoader<S>(problem, shared, static_cast<Operand>(warp - kQueryWarps)).run();
    }
  } else {
    if (S::kWide) grow_registers<232>();
    Consumer<T, S>(problem, shared).run();
  }
}

template <typename S>
int blocks_for(Tensor q, const Problem& problem) {
  const int64_t row_tiles =
      int64_t{problem.tokens} * problem.group / S::kRows + std::min(problem.requests + 2, problem.tokens);
  return std::min<int64_t>(row_tiles * problem.kv_heads * problem.parts, multiprocessors(q));
}

template <typename T, typename S>
void launch_shape(Tensor q, const Problem& problem) {
  launch(attend<T, S>, q, blocks_for<S>(q, problem), S::kThreads, problem, sizeof(Shared<S>));
}

template <typename T, bool kMasked = false>
void launch_attention(Tensor q, const Problem& problem, bool wide) {
  if (problem.dim <= 64) {
    wide ? launch_shape<T, Shape<64, true, kMasked>>(q, problem)
         : launch_shape<T, Shape<64, false, kMasked>>(q, problem);
  } else {
    wide ? launch_shape<T, Shape<128, true, kMasked>>(q, problem)
         : launch_shape<T, Shape<128, false, kMasked>>(q, problem);
  }
}

// Each has a file of its own, so that they compile side by side.
extern template void launch_attention<__nv_bfloat16>(Tensor, const Problem&, bool);
extern template void launch_attention<__half>(Tensor, const Problem&, bool);
extern template void launch_attention<__nv_bfloat16, true>(Tensor, const Problem&, bool);
extern template void launch_attention<__half, true>(Tensor, const Problem&, bool);

}  // namespace truewarp::hopper
