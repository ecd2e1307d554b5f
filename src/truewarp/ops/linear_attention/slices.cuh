// How half a warp shares a row of a state, and the query and key that meet it.
#pragma once

#include "truewarp/cuda/reduce.cuh"
#include "truewarp/cuda/shares.cuh"

namespace truewarp::linear_attention {

constexpr int kLanesPerRow = 16;
constexpr int kQuadSize = 4;

// Four neighbouring elements. In fp32 they are one vector, so a warp's accesses to a state have no gaps.
template <typename T>
struct alignas(kQuadSize * sizeof(T)) Quad {
  uint32_t words[kQuadSize * sizeof(T) / sizeof(uint32_t)];
};

// Where a lane's first quad begins. Its others follow at every kLanesPerRow quads.
__device__ __forceinline__ int first_column() { return threadIdx.x % kLanesPerRow * kQuadSize; }

// A lane's part of a row of `kDim` elements, as they are stored.
template <typename T, int kDim>
struct Slice {
  static constexpr int kSize = kDim / kLanesPerRow;
  Quad<T> quads[kSize / kQuadSize];

  __device__ float operator[](int index) const {
    Pack<T> pack = {};
    memcpy(&pack, &quads[index / kQuadSize], sizeof(Quad<T>));
    return widen(pack)[index % kQuadSize];
  }

  __device__ void set(int index, T value) {
    memcpy(reinterpret_cast<char*>(quads) + index * sizeof(T), &value, sizeof(T));
  }

  // `first` is at the lane's first column. Alignment decides only how the elements are fetched.
  template <bool kAligned>
  __device__ void load(const T* first, int64_t step) {
#pragma unroll
    for (int i = 0; i < kSize; i += kAligned ? kQuadSize : 1) {
      if constexpr (kAligned) {
        quads[i / kQuadSize] = *reinterpret_cast<const Quad<T>*>(first + column(i));
      } else {
        set(i, first[column(i) * step]);
      }
    }
  }

  template <bool kAligned>
  __device__ void store(float* first, int64_t step) const {
#pragma unroll
    for (int i = 0; i < kSize; i += kAligned ? kQuadSize : 1) {
      if constexpr (kAligned) {
        *reinterpret_cast<Quad<float>*>(first + column(i)) = quads[i / kQuadSize];
      } else {
        first[column(i) * step] = (*this)[i];
      }
    }
  }

 private:
  __device__ static int column(int index) {
    return index / kQuadSize * kQuadSize * kLanesPerRow + index % kQuadSize;
  }
};

// Each lane sums its own columns in order, and a butterfly joins the lanes.
template <typename A, typename B, int kDim>
__device__ __forceinline__ float dot(const Slice<A, kDim>& a, const Slice<B, kDim>& b) {
  float sum = a[0] * b[0];
#pragma unroll
  for (int i = 1; i < kDim / kLanesPerRow; ++i) sum = fmaf(a[i], b[i], sum);
  return warp_reduce(sum, Sum{}, kLanesPerRow);
}

}  // namespace truewarp::linear_attention
