// Top-k, and top-p after it, for a k that leaves no more tokens in the running than the block has threads.
// Each thread then takes one token through the filters and the draw.
#pragma once

#include "draw.cuh"

namespace truewarp {

// Returns a floor for top-k's cut, from the best token of each thread's groups. If k of those reach it, so do
// few other tokens. For a larger k, where threads hold several of the best, the floor is a guess that should
// leave a quarter too many. It may turn out too high.
__device__ __forceinline__ uint64_t top_k_floor(const Candidates& candidates) {
  const float k = candidates.request().filters.top_k,
              holders = min(candidates.all_groups().end, kSamplerThreads);
  const float share_with_any = 1 - expf(-1.25f * k / holders);
  const int count = k <= 0.75f * holders ? k : ceilf(share_with_any * holders);
  uint64_t best = 0;
  candidates.for_each_group([&](const Group& group) { best = Max{}(best, group.best); });
  const uint64_t key = best != 0 ? candidates.key(best) : 0;
  return Max{}(floor_of_largest<64>(key, count, count + 4), kLowestKey);
}

// Returns the token drawn, or kUndecided if too many tokens reach `floor`, or too few.
__device__ __forceinline__ int draw_from_shortlist(const Candidates& candidates, uint64_t floor) {
  struct alignas(16) Entry {
    uint64_t key, mass;
  };
  __shared__ Entry entries[kSamplerThreads];
  __shared__ int listed;
  const Filters& filters = candidates.request().filters;
  if (filters.top_k > kSamplerThreads) return kUndecided;
  if (threadIdx.x == 0) listed = 0;
  candidates.for_each_key(floor, kHighestKey, [&](uint64_t key) {
    const int index = atomicAdd(&listed, 1);
    if (index < kSamplerThreads) entries[index].key = key;
  });
  const int count = listed;
  if (count > kSamplerThreads || (count < filters.top_k && floor > kLowestKey)) return kUndecided;

  const bool has_token = threadIdx.x < count;
  uint64_t key = 0, mass = 0, drawn = 0;
  if (has_token) {
    key = entries[threadIdx.x].key;
    entries[threadIdx.x].mass = mass = candidates.mass(value_of(key));
    drawn = Kept{candidates, kLowestKey}.drawn(value_of(key), id_of(key));
  }
  __syncthreads();

  int tokens_ahead = 0;
  uint64_t mass_ahead = 0;
  for (int index = 0; has_token && index < count; ++index) {
    const Entry other = entries[index];
    if (other.key > key) ++tokens_ahead, mass_ahead += other.mass;
  }
  bool stays = tokens_ahead < filters.top_k;
  if (filters.top_p < 1)
    stays &= mass_ahead < top_p_target(block_reduce(stays ? mass : 0, Sum{}), filters.top_p);
  return id_of(block_reduce(stays ? drawn : 0, Max{}));
}

}  // namespace truewarp
