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

// It goes by words, because the compiler would otherwise give each 16-bit element a register from its load
// on.
template <typename T>
__device__ __forceinline__ Floats widen(const Pack<T>& pack) {
  uint32_t words[sizeof(pack) / sizeof(uint32_t)];
  memcpy(words, &pack, sizeof(pack));
  Floats floats;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      floats[i] = __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      __half2 pair;
      memcpy(&pair, &words[i / 2], sizeof(pair));
      floats[i] = i % 2 ? __high2float(pair) : __low2float(pair);
    } else {
      static_assert(std::is_same_v<T, __nv_bfloat16>);
      floats[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000u : words[i / 2] << 16);
    }
  }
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

// `source` is aligned.
template <typename T>
__device__ __forceinline__ Pack<T> load_whole(const T* source) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < Pack<T>::kVectors; ++i) pack.vectors[i] = reinterpret_cast<const uint4*>(source)[i];
  return pack;
}

// `target` is aligned and in global memory. Written in C++, some of these stores would be split in four, and
// the loads that feed them would be put off until `wanted` is known.
template <typename T>
__device__ __forceinline__ void store_whole(T* target, const Pack<T>& pack, bool wanted = true) {
#pragma unroll
  for (int i = 0; i < Pack<T>::kVectors; ++i) {
    uint4* address = reinterpret_cast<uint4*>(target) + i;
    const uint4 vector = pack.vectors[i];
#ifdef __HIPCC__
    if (wanted) *address = vector;
#else
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}"
                 :
                 : "l"(__cvta_generic_to_global(address)), "r"(vector.x), "r"(vector.y), "r"(vector.z),
                   "r"(vector.w), "r"(int{wanted})
                 : "memory");
#endif
  }
}

// Returns the pack that starts at `column`, a multiple of eight, with `fill` past the row's end.
template <typename T>
__device__ __forceinline__ Pack<T> load(const Row<T>& row, int64_t column, float fill = 0.0f) {
  Pack<T> pack = {};
  if (row.aligned && column + kPackSize <= row.width) {
    pack = load_whole(row.data + column);
  } else if (column >= row.width) {
    pack = round_to<T>({fill, fill, fill, fill, fill, fill, fill, fill});
  } else {
#pragma unroll 1
    for (int i = 0; i < kPackSize; ++i)
      shift(pack, column + i < row.width ? row[column + i] : static_cast<T>(fill));
  }
  return pack;
}

// Loads packs `stride` columns apart. If all are whole, as is usual, no branch comes between the loads.
template <typename T, int kCount>
__device__ __forceinline__ void load_packs(Pack<T> (&packs)[kCount], const Row<T>& row, int column,
                                           int stride, float fill) {
  if (row.aligned && column + (kCount - 1) * stride + kPackSize <= row.width) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) packs[i] = load_whole(row.data + column + i * stride);
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) packs[i] = load(row, column + i * stride, fill);
  }
}

// Stores as much of the pack as the row has room for.
template <typename T>
__device__ __forceinline__ void store(const Row<T>& row, int64_t column, Pack<T> pack) {
  if (row.aligned && column + kPackSize <= row.width) {
    store_whole(row.data + column, pack);
  } else {
#pragma unroll 1
    for (int i = 0; i < kPackSize && column + i < row.width; ++i) row[column + i] = shift(pack, T{});
  }
}

}  // namespace truewarp
