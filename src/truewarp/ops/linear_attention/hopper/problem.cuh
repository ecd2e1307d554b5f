// What the chunked form's scan is given, and what its warps share. kernel.py describes the two passes.
#pragma once

#include "truewarp/cuda/reduce.cuh"
#include "truewarp/hopper/copies.cuh"

namespace truewarp::linear_attention {

using namespace hopper;

// A block carries kSide rows of one state through chunks of kSide tokens. Every tile is that square.
constexpr int kSide = 64;
constexpr int kTileBytes = kSide * kSwizzleBytes;
constexpr int kTileVectors = kTileBytes / kVectorBytes, kRowVectors = kSwizzleBytes / kVectorBytes;
constexpr int kStages = 3;

// As the first pass leaves them for each chunk and head.
struct Factors {
  float recall[kSide], read[kSide], write[kSide];
  float carry, unused[kSide - 1];
};

struct Problem {
  CUtensorMap q, k, v, matrices, factors;
  RowArray<uint16_t, 2> out;
  RowArray<float, 3> states;
  const float* log_decay;
  Indices slots, cu_seqlens;
  Divisor blocks_per_head, heads, heads_per_key;
  int head_count, tokens;
  int64_t slot_count;
  float scale;
};

struct Work {
  int request, head, first_row, start, end;
  int64_t slot;

  __device__ explicit Work(const Problem& problem) {
    const uint32_t matrix = blockIdx.x / problem.blocks_per_head;
    request = matrix / problem.heads;
    head = matrix % problem.heads;
    first_row = blockIdx.x % problem.blocks_per_head * kSide;
    slot = problem.slots[request];
    start = clamp(problem.cu_seqlens[request], 0, problem.tokens);
    end = clamp(problem.cu_seqlens[request + 1], start, problem.tokens);
  }

  __device__ int chunks() const { return ceil_div(end - start, kSide); }
  __device__ int first_token(int chunk) const { return start + chunk * kSide; }
  __device__ int tokens_in(int chunk) const { return min(end - first_token(chunk), kSide); }
};

// Lightning attention's decay for each token, as a power of two. The limit is reference.py's.
__device__ __forceinline__ float decay_rate(const Problem& problem, const Work& work) {
  constexpr float kLeastLogDecay = -80.0f, kLog2E = 1.4426950408889634f;
  const float log_decay = problem.log_decay[work.head];
  return (log_decay < kLeastLogDecay ? kLeastLogDecay : log_decay) * kLog2E;
}

struct Tile {
  uint4 vectors[kTileVectors];
};

// Each tile has a row for each token. The output takes the place of the values.
template <int kDim>
struct alignas(kTileAlignment) Stage {
  Tile queries[kDim / kSide], keys[kDim / kSide], values, solution, scores;
  Factors factors;
};

template <int kDim>
struct Shared {
  Stage<kDim> stages[kStages];
  Barrier full[kStages], done[kStages];
};

}  // namespace truewarp::linear_attention
