// A stable counting sort of many copies by expert. A first kernel counts each chunk of them. In the second,
// every block adds up those counts to find where its own chunk's copies go.
#pragma once

#include "truewarp/cuda/launch.cuh"
#include "truewarp/cuda/reduce.cuh"

namespace truewarp {

// A block has a thread for each expert.
constexpr int kSortThreads = 1024, kSortWarps = kSortThreads / kWarpSize;

// The expert of each copy of a token, in the tokens' order. A dropped copy has the id `experts`.
struct Choices {
  const int32_t* words;
  bool wide;
  uint32_t copies, experts;

  // `ids` is dense, and int32 or int64.
  Choices(Tensor ids, uint32_t experts)
      : words(static_cast<const int32_t*>(ids.data_ptr())),
        wide(ids.dtype().bits == 64),
        copies(Layout(ids, ids.ndim()).count()),
        experts(experts) {}

  __device__ uint32_t operator[](uint32_t copy) const {
    const uint32_t low = copy < copies ? words[copy << wide] : -1;
    const uint32_t high = copy < copies && wide ? words[2 * copy + 1] : 0;
    return high == 0 ? min(low, experts) : experts;
  }
};

struct Sorting {
  Choices choices;
  uint32_t chunk_size;    // A multiple of the block's.
  int32_t* chunk_counts;  // [chunks, experts]
  Elements<int32_t> offsets, places;
};

static __global__ void __launch_bounds__(kSortThreads) count_chunks(const __grid_constant__ Sorting job) {
  __shared__ int counts[kSortThreads];
  const uint32_t experts = job.choices.experts;
  admit_next_kernel();
  counts[threadIdx.x] = 0;
  __syncthreads();
  await_inputs();
  for (uint32_t step = threadIdx.x; step < job.chunk_size; step += kSortThreads) {
    const uint32_t id = job.choices[blockIdx.x * job.chunk_size + step];
    if (id < experts) atomicAdd(&counts[id], 1);
  }
  __syncthreads();
  if (threadIdx.x < experts) job.chunk_counts[blockIdx.x * experts + threadIdx.x] = counts[threadIdx.x];
}

// Returns the sum of `value` over the block's earlier threads.
__device__ __forceinline__ int sum_before(int value) {
  __shared__ int of_warp[kSortWarps];
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  int running = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, running, distance);
    if (lane >= distance) running += earlier;
  }
  if (lane == kWarpSize - 1) of_warp[warp] = running;
  __syncthreads();
  return warp_reduce(lane < warp ? of_warp[lane] : 0, Sum{}) + running - value;
}

// Returns a bit for each lane that has the same `id`.
__device__ __forceinline__ uint32_t lanes_with(uint32_t id) {
#ifdef __HIPCC__
  uint32_t lanes = 0;
  for (int distance = 0; distance < kWarpSize; ++distance)
    lanes |= uint32_t{__shfl_xor_sync(kWholeWarp, id, distance) == id}
             << (threadIdx.x % kWarpSize ^ distance);
  return lanes;
#else
  return __match_any_sync(kWholeWarp, id);
#endif
}

// Writes the offsets, and returns where the block's first copy for expert `threadIdx.x` goes.
__device__ __forceinline__ int first_place(const Sorting& job) {
  __shared__ int in_all[kSortThreads], in_earlier[kSortThreads];
  const uint32_t experts = job.choices.experts, thread = threadIdx.x;
  in_all[thread] = in_earlier[thread] = 0;
  __syncthreads();
  // With few experts, several threads share each one's chunks.
  const uint32_t sharers = kSortThreads / experts, sharer = thread / experts, expert = thread % experts;
  if (sharer < sharers) {
    int all = 0, earlier = 0;
#pragma unroll 8
    for (uint32_t chunk = sharer; chunk < gridDim.x; chunk += sharers) {
      const int count = job.chunk_counts[chunk * experts + expert];
      all += count;
      earlier += chunk < blockIdx.x ? count : 0;
    }
    atomicAdd(&in_all[expert], all);
    atomicAdd(&in_earlier[expert], earlier);
  }
  __syncthreads();
  const int offset = sum_before(in_all[thread]);
  if (blockIdx.x == 0 && thread < experts) job.offsets[thread + 1] = offset + in_all[thread];
  if (blockIdx.x == 0 && thread == 0) job.offsets[0] = 0;
  return offset + in_earlier[thread];
}

static __global__ void __launch_bounds__(kSortThreads) place_chunks(const __grid_constant__ Sorting job) {
  __shared__ int next_place[kSortThreads];
  __shared__ uint8_t in_warp[kSortWarps][kSortThreads];  // Each warp's copies for each expert, in one round.
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  admit_next_kernel();
  for (int other = 0; other < kSortWarps; ++other) in_warp[other][threadIdx.x] = 0;
  await_inputs();
  next_place[threadIdx.x] = first_place(job);
  for (uint32_t step = threadIdx.x; step < job.chunk_size; step += kSortThreads) {
    const uint32_t copy = blockIdx.x * job.chunk_size + step, id = job.choices[copy], peers = lanes_with(id);
    const bool kept = id < job.choices.experts;
    if (kept) in_warp[warp][id] = __popc(peers);
    __syncthreads();
    int place = -1;
    if (kept) {
      place = next_place[id] + __popc(peers & ((1u << lane) - 1));
      for (int other = 0; other < warp; ++other) place += in_warp[other][id];
    }
    if (copy < job.choices.copies) job.places[copy] = place;
    __syncthreads();
    if (kept) {
      atomicAdd(&next_place[id], 1);
      in_warp[warp][id] = 0;
    }
    __syncthreads();
  }
}

inline void sort_by_expert(const Choices& choices, Tensor chunk_counts, Tensor offsets, Tensor places) {
  const uint32_t chunks = chunk_counts.size(0);
  const uint32_t chunk_size = ceil_div(choices.copies, int64_t{chunks} * kSortThreads) * kSortThreads;
  const Sorting job{choices, chunk_size, static_cast<int32_t*>(chunk_counts.data_ptr()),
                    Elements<int32_t>(offsets), Elements<int32_t>(places)};
  launch(count_chunks, places, chunks, kSortThreads, job);
  launch(place_chunks, places, chunks, kSortThreads, job);
}

}  // namespace truewarp
