// How the dp4a kernel's operands reach shared memory. These GPUs have no asynchronous copy, so a thread
// fetches its share of the next step into registers, multiplies the present one, and only then stores it.
#pragma once

#include <cstring>

#include "scales.h"
#include "truewarp/cuda/hip.cuh"

namespace truewarp::scaled_gemm::dp4a {

// The shortest span. Scales are staged for each chunk, whatever their groups.
constexpr int kChunk = 32;
constexpr int kVector = kVectorBytes;

// A matrix of int8, or one for each expert.
struct Codes {
  explicit Codes(Tensor tensor)
      : data(static_cast<const int8_t*>(tensor.data_ptr())),
        expert_stride(tensor.ndim() > 2 ? tensor.stride(0) : 0),
        row_stride(tensor.stride(-2)),
        step(tensor.stride(-1)),
        depth(tensor.size(-1)),
        is_in_vectors(step == 1 &&
                      (reinterpret_cast<uintptr_t>(data) | expert_stride | row_stride | depth) % kVector ==
                          0) {}

  const int8_t* data;
  int64_t expert_stride, row_stride, step;
  int depth;
  bool is_in_vectors;
};

// The rows of one operand that a tile reads: `count` of them from `first` on, in the matrix of `expert`.
struct Band {
  int expert, first, count;
};

// Returns up to 16 codes that lie `step` apart, and then zeros. Inlined, it would crowd the usual path.
static __device__ __noinline__ int4 gather(const int8_t* source, int64_t step, int count) {
  int words[4] = {};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (i < count) words[i / 4] |= static_cast<uint32_t>(static_cast<uint8_t>(source[i * step])) << i % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

// A thread's share of `kRows` rows of `kWidth` entries. Neighbouring threads take neighbouring entries.
template <typename T, int kRows, int kWidth, int kThreads>
class Share {
 public:
  // The spare entry puts the rows that a warp reads together in different banks.
  using Staged = T[kRows][kWidth + 1];

  // `read(row, entry)` gives one entry. The rows past `rows`, and the entries past `width`, are zeros.
  template <typename Read>
  __device__ __forceinline__ void fetch(int rows, int width, Read read) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      held_[i] = row(i) < rows && entry() < width ? read(row(i), entry()) : T{};
  }

  __device__ __forceinline__ void store(Staged& staged) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (kRows % kRowsAtOnce == 0 || row(i) < kRows) staged[row(i)][entry()] = held_[i];
    }
  }

 private:
  static_assert(kThreads % kWidth == 0);
  static constexpr int kRowsAtOnce = kThreads / kWidth, kCount = ceil_div(kRows, kRowsAtOnce);

  static __device__ __forceinline__ int row(int i) { return threadIdx.x / kWidth + i * kRowsAtOnce; }
  static __device__ __forceinline__ int entry() { return threadIdx.x % kWidth; }

  T held_[kCount];
};

template <typename Vectors>
__device__ __forceinline__ void fetch_codes(Vectors& share, const Codes& codes, Band band, int k) {
  const int8_t* corner = codes.data + band.expert * codes.expert_stride + band.first * codes.row_stride;
  const int width = (codes.depth - k + kVector - 1) / kVector;
  if (codes.is_in_vectors) {
    share.fetch(band.count, width, [&](int row, int vector) {
      return *reinterpret_cast<const int4*>(corner + row * codes.row_stride + k + vector * kVector);
    });
  } else {
    share.fetch(band.count, width, [&](int row, int vector) {
      const int column = k + vector * kVector;
      return gather(corner + row * codes.row_stride + column * codes.step, codes.step, codes.depth - column);
    });
  }
}

// Fetches the scale or zero point of each chunk from `k` on, or `otherwise` if they are not `wanted`.
template <typename Chunks, typename T, typename Entry>
__device__ __forceinline__ void fetch_blocks(Chunks& share, const Blocks<T>& blocks, bool wanted,
                                             Entry otherwise, Band band, int k, int depth) {
  share.fetch(band.count, (depth - k + kChunk - 1) / kChunk, [&](int row, int chunk) {
    return wanted ? Entry(blocks.at(band.expert, band.first + row, k + chunk * kChunk)) : otherwise;
  });
}

}  // namespace truewarp::scaled_gemm::dp4a
