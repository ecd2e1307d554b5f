// What one thread of a row-wise kernel loads and stores.
//
// With few rows such a kernel takes as long as its chain of dependent steps. So it works out its addresses
// before `await_inputs`, while the kernel before it still runs, and issues all its loads before it uses one.
#pragma once

#include "truewarp/cuda/overlap.cuh"
#include "truewarp/cuda/packs.cuh"

namespace truewarp {

// Up to this many threads run all at once, so latency decides their time. Beyond it, bandwidth does.
constexpr int64_t kSmallGridThreads = 1 << 17;

__device__ __forceinline__ bool grid_is_small() {
  return int64_t{gridDim.x} * blockDim.x <= kSmallGridThreads;
}

// Keeps the compiler from putting off the arithmetic for `address` until after `await_inputs`.
__device__ __forceinline__ void compute_now([[maybe_unused]] const void* address) {
#ifndef __HIPCC__
  asm volatile("" ::"l"(address));
#endif
}

// Has the code above issued before the code below. To save registers, the assembler otherwise leaves
// addresses until after `await_inputs`, and loads until after the first use of another, which costs a trip to
// memory. It moves code across barriers but not across a loop, so this is a loop that never repeats.
__device__ __forceinline__ void scheduling_fence() {
#ifndef __HIPCC__
  asm volatile(
      "{.reg .pred p; .reg .b32 n; again: mov.b32 n, %nctaid.x; setp.eq.b32 p, n, 0; @p bra.uni again;}" ::
          : "memory");
#endif
}

// An int32 or int64 as it was loaded. Neither loading nor decoding it takes a branch.
struct LoadedIndex {
  int32_t low, high;
  bool narrow;

  // A negative index comes out past any limit.
  __device__ uint64_t value() const {
    return uint64_t{static_cast<uint32_t>(narrow ? high >> 31 : high)} << 32 | static_cast<uint32_t>(low);
  }
};

// One row's entry in a tensor of indices.
class StoredIndex {
 public:
  __device__ StoredIndex(const void* address, bool narrow)
      : words_(static_cast<const int32_t*>(address)), narrow_(narrow) {}
  __device__ StoredIndex(const Indices& indices, uint32_t row)
      : StoredIndex(indices.address(row), indices.is_narrow()) {}

  __device__ void prefetch(bool wanted = true) const {
    compute_now(words_);
    if (wanted && grid_is_small()) prefetch_sector(words_);
  }
  __device__ LoadedIndex load() const { return {words_[0], words_[narrow_ ? 0 : 1], narrow_}; }

 private:
  const int32_t* words_;
  bool narrow_;
};

template <typename T, int kCount>
struct Packs {
  Pack<T> packs[kCount];

  __device__ Pack<T>& operator[](int index) { return packs[index]; }
  __device__ const Pack<T>& operator[](int index) const { return packs[index]; }
};

// Whether these tensors suit a whole share: rows are aligned, and one or more packs long with nothing over.
template <typename... Tensors>
bool in_whole_packs(const Tensors&... tensors) {
  constexpr int64_t kMaxWidth = 1 << 30;
  const auto suits = [](const auto& row) {
    return row.aligned && row.width % kPackSize == 0 && row.width > 0 && row.width <= kMaxWidth;
  };
  return (suits(tensors.first()) && ...);
}

// One thread's share of a row: `kCount` packs, `stride` columns apart. What it loads past the row's end is
// not stored, and is zero within a pack that the end cuts short.
//
// A `kWhole` share has the same packs, each in one instruction and without a branch: a pack past the end
// reads the row's first in its place.
template <int kCount, bool kWhole>
struct Share {
  using Column = std::conditional_t<kWhole, int, int64_t>;
  Column column;
  int stride;

  __device__ Share next() const { return {column + kCount * stride, stride}; }

  template <typename T>
  __device__ bool is_inside(const Row<T>& row, int index) const {
    return column + index * stride < static_cast<Column>(row.width);
  }

  // Has the addresses worked out here, and not where they are first needed.
  template <typename T>
  __device__ void locate(const Row<T>& row) const {
#pragma unroll
    for (int i = 0; kWhole && i < kCount; ++i) compute_now(address(row, i));
  }

  // Also fetches the packs into the L2 cache. That is only worth it for what the previous kernel does not
  // write, and costs dearly if many teams ask for the same bytes.
  template <typename T>
  __device__ void prefetch(const Row<T>& row, bool wanted = true) const {
    locate(row);
#pragma unroll
    for (int i = 0; kWhole && i < kCount; ++i) {
      if (wanted && grid_is_small()) prefetch_sector(address(row, i));
    }
  }

  template <typename T>
  __device__ Packs<T, kCount> load(const Row<T>& row) const {
    Packs<T, kCount> packs;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      packs[i] = kWhole ? load_whole(address(row, i)) : truewarp::load(row, column + i * stride);
    return packs;
  }

  template <typename T>
  __device__ void store(const Row<T>& row, const Packs<T, kCount>& packs, bool wanted = true) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kWhole) {
        store_whole(address(row, i), packs[i], wanted & is_inside(row, i));
      } else if (wanted) {
        truewarp::store(row, column + i * stride, packs[i]);
      }
    }
  }

 private:
  template <typename T>
  __device__ T* address(const Row<T>& row, int index) const {
    return row.data + static_cast<uint32_t>(is_inside(row, index) ? column + index * stride : 0);
  }
};

}  // namespace truewarp
