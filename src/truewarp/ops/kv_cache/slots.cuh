// Where a slot lies in a paged cache.
#pragma once

#include "truewarp/tensors.h"

namespace truewarp {

struct Place {
  bool exists;
  uint32_t page, row;
};

class Slots {
 public:
  explicit Slots(Tensor cache) : count_(cache.size(0) * cache.size(1)), page_size_(cache.size(1)) {
    if (count_ > INT32_MAX)
      TVM_FFI_THROW(ValueError) << "a cache has " << count_ << " slots; the limit is 2^31 - 1";
  }

  __device__ Place find(uint64_t slot) const {
    const uint32_t kept = slot < count_ ? slot : 0;
    return {slot < count_, kept / page_size_, kept % page_size_};
  }

 private:
  uint64_t count_;
  Divisor page_size_;
};

}  // namespace truewarp
