// The arithmetic of attention on Hopper. All that shows in the bits is here, and every schedule shares it.
#pragma once

#include <cmath>

#include "truewarp/cuda/approximate.cuh"
#include "truewarp/cuda/reduce.cuh"

namespace truewarp::hopper {

constexpr int kTileKeys = 128, kLaneKeys = kTileKeys / 4;

// A segment is 4 tiles long at first, so that a short decode still spreads over the GPU, and then 8,
// because prefill pays for each fold.
constexpr int kShortSegments = 4;

__device__ __forceinline__ bool starts_segment(int tile) {
  return (tile & (tile < 4 * kShortSegments ? 3 : 7)) == 0;
}

__device__ __forceinline__ int segment_count(int tiles) {
  const int early = min(tiles, 4 * kShortSegments);
  return (early + 3) / 4 + (tiles - early + 7) / 8;
}

__device__ __forceinline__ int segment_of(int tile) { return segment_count(tile + 1) - 1; }

__device__ __forceinline__ int segment_start(int segment) {
  return 8 * segment - 4 * min(segment, kShortSegments);
}

// What a query row knows of some keys besides its weighted values: the largest scaled score, in bits, and
// the sum of 2^(score - top).
struct alignas(8) Summary {
  float top = -INFINITY, mass = 0.0f;
};

// A sink is a key before all others, with a given score and a value of zero.
__device__ __forceinline__ Summary sink_summary(float score) { return {score * 1.4426950408889634f, 1.0f}; }

// What exponents are taken against: a row that has seen no key would otherwise compute -inf - -inf.
__device__ __forceinline__ float base_of(float top) { return top == -INFINITY ? 0.0f : top; }

// Four neighbouring lanes share a row. This is where a lane keeps the i-th of its own columns of its first
// or second row.
__device__ __forceinline__ constexpr int accumulator(int row, int i) { return i / 2 * 4 + row * 2 + i % 2; }

// Takes in the largest of a row's scores for one tile, and returns the factor by which its mass and values
// so far must shrink. If all the scores are -inf, neither this nor `weigh` changes anything.
__device__ __forceinline__ float raise_top(Summary& summary, const float (&scores)[kTileKeys / 2], int row,
                                           float scale) {
  // Two chains, because one would wait on its own latency.
  float largest[2] = {scores[accumulator(row, 0)], scores[accumulator(row, 1)]};
#pragma unroll
  for (int i = 2; i < kLaneKeys; ++i) largest[i % 2] = fmaxf(largest[i % 2], scores[accumulator(row, i)]);
  const float old_top = summary.top;
  summary.top = fmaxf(old_top, warp_reduce(fmaxf(largest[0], largest[1]), Max{}, 4) * scale);
  return fast_exp2(old_top - base_of(summary.top));
}

// Then turns the scores into weights, and adds them to the mass. That is this lane's share, until
// `whole_row`.
__device__ __forceinline__ void weigh(Summary& summary, float (&scores)[kTileKeys / 2], int row, float scale,
                                      float shrink) {
  const float base = base_of(summary.top);
  float sums[2];
#pragma unroll
  for (int i = 0; i < kLaneKeys; ++i) {
    float& score = scores[accumulator(row, i)];
    score = fast_exp2(fmaf(score, scale, -base));
    sums[i % 2] = i < 2 ? score : sums[i % 2] + score;
  }
  summary.mass = fmaf(summary.mass, shrink, sums[0] + sums[1]);
}

__device__ __forceinline__ Summary whole_row(Summary share) {
  return {share.top, warp_reduce(share.mass, Sum{}, 4)};
}

// Joins some keys with the segment that follows them. An empty side changes nothing.
class Fold {
 public:
  // Makes `left` the summary of both.
  __device__ void join(Summary& left, Summary right) {
    const float top = fmaxf(left.top, right.top);
    left_share_ = fast_exp2(left.top - base_of(top));
    right_share_ = fast_exp2(right.top - base_of(top));
    left = {top, (*this)(left.mass, right.mass)};
  }

  __device__ float operator()(float left, float right) const {
    return fmaf(left, left_share_, right * right_share_);
  }

 private:
  float left_share_, right_share_;
};

// A row's results: zeros and -inf if it saw no key.
class Finish {
 public:
  __device__ explicit Finish(Summary summary)
      : top_(summary.top),
        mass_(summary.mass == 0.0f ? 1.0f : summary.mass),
        inverse_(fast_reciprocal(mass_)) {}

  // Adding zero drops the sign of a zero, which masked keys could otherwise decide.
  __device__ float output(float value) const { return fmaf(value, inverse_, 0.0f); }
  __device__ float log_sum_exp() const { return fmaf(top_, 0.6931471805599453f, logf(mass_)); }

 private:
  float top_, mass_, inverse_;
};

}  // namespace truewarp::hopper
