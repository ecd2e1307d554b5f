// Folds the parts that the attention kernel stored apart. A warp takes one head of one token.
#pragma once

#include "problem.cuh"
#include "truewarp/hopper/wgmma.cuh"

namespace truewarp::hopper {

constexpr int kJoinWarps = 4;

template <typename T>
__device__ __forceinline__ void join_head(const Problem& problem, int token, int head, int parts,
                                          int channel) {
  // The folds are a chain, so their loads go out in batches.
  constexpr int kBatch = 12;
  Summary total;
  float4 values = {};
  for (int first = 0; first < parts; first += kBatch) {
    Summary summaries[kBatch];
    float4 loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* record = problem.partial(min(first + i, parts - 1), token, head);
      summaries[i] = *reinterpret_cast<const Summary*>(record + problem.record - 4);
      loaded[i] = *reinterpret_cast<const float4*>(record + channel);
    }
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
  const uint32_t pairs[] = {round_pair<T>(finish.output(values.x), finish.output(values.y)),
                            round_pair<T>(finish.output(values.z), finish.output(values.w))};
  const Row<uint16_t> out = problem.out.row(problem.out.offset(0, token, head), problem.dim);
#pragma unroll
  for (int i = 0; i < 4; ++i) out[channel + i] = pairs[i / 2] >> (i % 2 * 16);
  if (problem.lse && channel == 0)
    problem.lse[int64_t{token} * problem.heads() + head] = finish.log_sum_exp();
}

template <typename T>
__global__ void __launch_bounds__(kJoinWarps* kWarpSize) join(const __grid_constant__ Problem problem) {
  admit_next_kernel();
  await_inputs();
  const int token = blockIdx.x, channel = threadIdx.x * 4;
  const int parts = min(problem.parts_used[token], problem.parts);
  if (parts <= 1 || channel >= problem.dim) return;
  for (int head = blockIdx.y * kJoinWarps + threadIdx.y; head < problem.heads();
       head += gridDim.y * kJoinWarps)
    join_head<T>(problem, token, head, parts, channel);
}

// In a large batch most tokens have one part, so the grid is kept to about one wave.
template <typename T>
void launch_join(Tensor q, const Problem& problem) {
  const int64_t across =
      std::min(ceil_div(q.size(1), kJoinWarps), ceil_div(4 * multiprocessors(q), problem.tokens));
  launch(join<T>, q, dim3(problem.tokens, across), dim3(kWarpSize, kJoinWarps), problem);
}

}  // namespace truewarp::hopper
