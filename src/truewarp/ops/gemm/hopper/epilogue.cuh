// Takes a warp's 16 rows of finished sums to the output. wgmma.cuh says which lane holds which.
#pragma once

#include "../../activation/activate.cuh"
#include "schedule.cuh"
#include "truewarp/cuda/reduce.cuh"
#include "truewarp/hopper/wgmma.cuh"

namespace truewarp::gemm {

template <typename T>
__device__ __forceinline__ float2 widen_pair(uint32_t word) {
  T pair[2];
  memcpy(pair, &word, sizeof(word));
  return {static_cast<float>(pair[0]), static_cast<float>(pair[1])};
}

template <typename T, int kHalves, int kSums>
__device__ __forceinline__ void add_bias(const Product& product, Corner corner, float (&sums)[kSums]) {
  const int column = corner.column + threadIdx.x % 4 * 2, columns_left = product.out.columns - column;
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const T* biases = static_cast<const T*>(product.bias) + half * product.out.columns + column;
#pragma unroll
    for (int i = 0; i < kSums / kHalves; i += 4) {
      const float2 bias =
          widen_pair<T>(2 * i < columns_left ? *reinterpret_cast<const uint32_t*>(biases + 2 * i) : 0);
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[half * kSums / kHalves + i + j] += j % 2 ? bias.y : bias.x;
    }
  }
}

// The halves are first rounded, as they would be on their way through memory to `gated_activation`.
template <typename T>
__device__ __forceinline__ float gate(float gate_sum, float up_sum) {
  const float2 rounded = widen_pair<T>(hopper::round_pair<T>(gate_sum, up_sum));
  return activate<Kind::kSilu, T>(rounded.x) * rounded.y;
}

// Each way to store takes `result(i)` for a lane's value i. Computing them as they go spares registers.
// A result that is a word holds values i and i + 1, already rounded.
template <typename T, typename Result>
__device__ __forceinline__ uint32_t rounded_pair(Result result, int i) {
  if constexpr (std::is_same_v<decltype(result(i)), uint32_t>) {
    return result(i);
  } else {
    const float first = result(i), second = result(i + 1);
    return hopper::round_pair<T>(first, second);
  }
}

template <typename Out, int kWidth, typename Result>
__device__ __forceinline__ void store_directly(const Product& product, Corner corner, Result result) {
  const int lane = threadIdx.x % kWarpSize, column = corner.column + lane % 4 * 2;
  const int columns_left = product.out.columns - column;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = corner.row + 8 * half + lane / 4;
    if (row >= product.out.rows) return;
    if (!corner.owns(row, 1)) continue;
    Out* out = static_cast<Out*>(product.out.data) + row * product.out.row_stride + column;
#pragma unroll
    for (int i = 0; i < kWidth / 2; i += 4) {
      if (2 * i >= columns_left) break;
      if constexpr (std::is_same_v<Out, float>) {
        *reinterpret_cast<float2*>(out + 2 * i) = {result(i + 2 * half), result(i + 2 * half + 1)};
      } else {
        *reinterpret_cast<uint32_t*>(out + 2 * i) = rounded_pair<Out>(result, i + 2 * half);
      }
    }
  }
}

// Leaves the stores to the copy engine, so that they overlap the next tile. `room` is this warp's own.
template <typename T, int kWidth, typename Result>
__device__ __forceinline__ void store_in_slices(const Product& product, Corner corner, uint32_t room,
                                                Result result) {
  constexpr int kColumns = slice_columns(kWidth), kRowBytes = kColumns * sizeof(T);
  const int lane = threadIdx.x % kWarpSize;
  int used = 0;
#pragma unroll
  for (int column = 0; column < kWidth; column += kColumns) {
    if (used == 0) {
      if (lane == 0) hopper::await_stores<0>();
      __syncwarp();
    }
    const uint32_t slice = room + used;
#pragma unroll
    for (int part = 0; part < kColumns; part += 16) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i] = rounded_pair<T>(result, (column + part) / 2 + 2 * i);
      // At any width, the swizzle flips a vector's place in its row by the number of its 128-byte line.
      const uint32_t offset = lane % kWarpRows * kRowBytes + (part + lane / kWarpRows * 8) * sizeof(T);
      hopper::store_matrices(slice + (offset ^ (offset / hopper::kSwizzleBytes * 16 % kRowBytes)), words);
    }
    hopper::publish_shared_memory();
    __syncwarp();
    if (lane == 0) {
      hopper::store_box(product.out_slices, {corner.column + column, corner.row}, slice);
      hopper::commit_stores();
    }
    used += kWarpRows * kRowBytes;
    if (used == product.plan.room_bytes) used = 0;
  }
}

template <typename T, int kWidth, typename Result>
__device__ __forceinline__ void store_rounded(const Product& product, Corner corner, uint32_t room,
                                              Result result) {
  if constexpr (slice_columns(kWidth) > 0) {
    if (product.plan.room_bytes && corner.owns(corner.row, kWarpRows))
      return store_in_slices<T, kWidth>(product, corner, room, result);
  }
  store_directly<T, kWidth>(product, corner, result);
}

template <typename T, int kWidth>
__device__ __forceinline__ void finish(const Product& product, Corner corner, uint32_t room,
                                       float (&sums)[kWidth / 2]) {
  // Each half is whole groups of 8 columns, so the lane that holds a gate also holds its up value.
  static_assert(kWidth % 16 == 0);
  if (product.plan.halves == 2) {
    if (product.bias) add_bias<T, 2>(product, corner, sums);
    const auto gated = [&](int i) { return gate<T>(sums[i], sums[kWidth / 4 + i]); };
    return store_rounded<T, kWidth / 2>(product, corner, room, gated);
  }
  if (product.bias) add_bias<T, 1>(product, corner, sums);
  const auto sum = [&](int i) { return sums[i]; };
  if (product.out.is_fp32) return store_directly<float, kWidth>(product, corner, sum);
  store_rounded<T, kWidth>(product, corner, room, sum);
}

}  // namespace truewarp::gemm
