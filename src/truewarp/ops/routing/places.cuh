// A token's places are loaded several at once, and then their rows, so a thread waits for memory only twice.
#pragma once

#include "truewarp/tensors.h"

namespace truewarp {

constexpr int kChoicesAtOnce = 8;

class Places {
 public:
  // Those from `first` on, of a token's `own`. One that is not below `rows` counts as absent.
  __device__ Places(const Row<int32_t>& own, int first, uint32_t rows) : rows_(rows) {
#pragma unroll
    for (int i = 0; i < kChoicesAtOnce; ++i) places_[i] = first + i < own.width ? own[first + i] : -1;
  }

  __device__ bool has(int index) const { return places_[index] < rows_; }
  __device__ uint32_t operator[](int index) const { return places_[index]; }

 private:
  uint32_t places_[kChoicesAtOnce], rows_;
};

}  // namespace truewarp
