// Folds the parts that the attention kernel stored apart. A thread takes one vector of one head of one token.
#pragma once

#include "problem.cuh"

namespace truewarp::hopper::latent {

// Small blocks, so that a single token's parts come through many multiprocessors.
constexpr int kJoinThreads = 64, kJoinPieces = kLatentWidth / 4 / kJoinThreads;

template <typename T>
__device__ __forceinline__ void join_vector(const Problem& problem, int token, int head, int parts,
                                            int vector) {
  // The folds are a chain, so their loads go out in batches.
  constexpr int kBatch = 16;
  Summary total;
  float4 values = {};
  for (int first = 0; first < parts; first += kBatch) {
    Summary summaries[kBatch];
    float4 loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* record = problem.partial(min(first + i, parts - 1), token, head);
      summaries[i] = *reinterpret_cast<const Summary*>(record + kLatentWidth);
      loaded[i] = reinterpret_cast<const float4*>(record)[vector];
    }
    __syncwarp();  // Without it, the assembler puts each load off until its fold.
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= parts) break;
      Fold fold;
      fold.join(total, summaries[i]);
      values = {fold(values.x, loaded[i].x), fold(values.y, loaded[i].y), fold(values.z, loaded[i].z),
                fold(values.w, loaded[i].w)};
    }
  }

  const Finish finish(total);
  uint32_t* pairs =
      reinterpret_cast<uint32_t*>(problem.out.row(token, head).data) + vector / 4 * 8 + vector % 4;
  pairs[0] = round_pair<T>(finish.output(values.x), finish.output(values.y));
  pairs[4] = round_pair<T>(finish.output(values.z), finish.output(values.w));
  if (problem.lse && vector == 0) problem.lse[int64_t{token} * problem.heads + head] = finish.log_sum_exp();
}

template <typename T>
__global__ void __launch_bounds__(kJoinThreads, 8) join(const __grid_constant__ Problem problem) {
  await_inputs();
  admit_next_kernel();
  const int token = blockIdx.x, parts = min(problem.parts_used[token], problem.parts);
  if (parts <= 1) return;
  for (int piece = blockIdx.y; piece < problem.heads * kJoinPieces; piece += gridDim.y)
    join_vector<T>(problem, token, piece / kJoinPieces, parts,
                   piece % kJoinPieces * kJoinThreads + threadIdx.x);
}

// In a large batch most tokens have one part, so the grid is kept to about one wave.
template <typename T>
void launch_join(Tensor q, const Problem& problem) {
  const int across =
      std::min(problem.heads * kJoinPieces, std::max(8 * multiprocessors(q) / problem.tokens, 1));
  launch(join<T>, q, dim3(problem.tokens, across), kJoinThreads, problem);
}

}  // namespace truewarp::hopper::latent
