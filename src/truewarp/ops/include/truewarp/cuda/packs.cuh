// Row kernels work on packs of eight elements. Alignment and strides decide only how a pack is
// fetched, never which thread gets which elements, so they cannot change a sum's order.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "truewarp/tensors.h"

namespace truewarp {

constexpr int kPackSize = 8;

template <typename Body>
void switch_float(Tensor tensor, Body&& body) {
  switch_dtype<__nv_bfloat16, __half>(tensor, body);
}

// Eight elements as they are stored.
template <typename T>
struct Pack {
  static constexpr int kVectors = kPackSize * sizeof(T) / kVectorBytes;
  uint4 vectors[kVectors];
};

// Eight elements as they are computed on.
struct Floats {
  float values[kPackSize];

  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};

// Drops the pack's first element, which it returns, and appends `last`. Moving elements through a pack
// like this lets a loop over them stay rolled: unrolled, the rare unaligned path would set every kernel's
// register count.
template <typename T>
__device__ __forceinline__ T shift(Pack<T>& pack, T last) {
  constexpr int kWords = sizeof(pack) / sizeof(uint32_t);
  uint32_t words[kWords + 1] = {};
  memcpy(words, &pack, sizeof(pack));
  memcpy(words + kWords, &last, sizeof(T));
  T first;
  memcpy(&first, words, sizeof(T));
#pragma unroll
  for (int i = 0; i < kWords; ++i) words[i] = __funnelshift_rc(words[i], words[i + 1], 8 * sizeof(T));
  memcpy(&pack, words, sizeof(pack));
  return first;
}

// Returns the pack that starts at `column`, a multiple of eight, with `fill` past the row's end.
template <typename T>
__device__ __forceinline__ Pack<T> load(const Row<T>& row, int64_t column, float fill = 0.0f) {
  Pack<T> pack = {};
  if (row.aligned && column + kPackSize <= row.width) {
#pragma unroll
    for (int i = 0; i < Pack<T>::kVectors; ++i)
      pack.vectors[i] = reinterpret_cast<const uint4*>(row.data + column)[i];
  } else if (column >= row.width) {
    T fills[kPackSize];
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) fills[i] = static_cast<T>(fill);
    memcpy(&pack, fills, sizeof(pack));
  } else {
#pragma unroll 1
    for (int i = 0; i < kPackSize; ++i)
      shift(pack, column + i < row.width ? row[column + i] : static_cast<T>(fill));
  }
  return pack;
}

// Stores as much of the pack as the row has room for.
template <typename T>
__device__ __forceinline__ void store(const Row<T>& row, int64_t column, Pack<T> pack) {
  if (row.aligned && column + kPackSize <= row.width) {
#pragma unroll
    for (int i = 0; i < Pack<T>::kVectors; ++i)
      reinterpret_cast<uint4*>(row.data + column)[i] = pack.vectors[i];
  } else {
#pragma unroll 1
    for (int i = 0; i < kPackSize && column + i < row.width; ++i) row[column + i] = shift(pack, T{});
  }
}

template <typename T>
__device__ __forceinline__ Floats widen(const Pack<T>& pack) {
  T elements[kPackSize];
  memcpy(elements, &pack, sizeof(pack));
  Floats floats;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) floats[i] = static_cast<float>(elements[i]);
  return floats;
}

template <typename T>
__device__ __forceinline__ Pack<T> round_to(const Floats& floats) {
  T elements[kPackSize];
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) elements[i] = static_cast<T>(floats[i]);
  Pack<T> pack;
  memcpy(&pack, elements, sizeof(pack));
  return pack;
}

}  // namespace truewarp
