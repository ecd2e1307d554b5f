// All that the choice of a row's token depends on, in a form that is the same for every dtype and layout.
#pragma once

#include <type_traits>

#include "rules.h"
#include "truewarp/cuda/packs.cuh"

namespace truewarp {

// A row that carries its dtype as a value, so that code which seldom loads from it is compiled only once.
class AnyRow {
 public:
  AnyRow() = default;

  template <typename T>
  __device__ explicit AnyRow(const Row<T>& row)
      : data_(row.data), width_(row.width), step_(row.step), aligned_(row.aligned), dtype_(dtype_of<T>) {}

  // Calls `body` with the row in its own type.
  template <typename Body>
  __device__ __forceinline__ auto typed(Body body) const {
    if (dtype_ == Dtype::kFloat) return body(as<float>());
    if (dtype_ == Dtype::kHalf) return body(as<__half>());
    return body(as<__nv_bfloat16>());
  }

 private:
  enum class Dtype { kFloat, kHalf, kBFloat };

  template <typename T>
  static constexpr Dtype dtype_of = std::is_same_v<T, float>    ? Dtype::kFloat
                                    : std::is_same_v<T, __half> ? Dtype::kHalf
                                                                : Dtype::kBFloat;

  template <typename T>
  __device__ Row<T> as() const {
    return {static_cast<T*>(data_), width_, step_, aligned_};
  }

  void* data_;
  int64_t width_, step_;
  bool aligned_;
  Dtype dtype_;
};

struct Request {
  AnyRow logits;
  Filters filters;
  uint64_t seed, position;

  __device__ bool is_top_p_alone() const {
    return !filters.best_only && filters.top_k == 0 && filters.top_p < 1;
  }

  // Calls `visit(index, random bits)` for each token of the pack that starts at the id `first`.
  template <typename Visit>
  __device__ __forceinline__ void for_each_draw(uint32_t first, Visit visit) const {
#pragma unroll
    for (int block = 0; block < kPackSize / 4; ++block) {
      const RandomBlock random = random_block(seed, position, first / 4 + block);
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(4 * block + i, random.words[i]);
    }
  }

  __device__ float noise(uint32_t id) const {
    // An index that is not a constant would move the words to local memory.
    const RandomBlock random = random_block(seed, position, id / 4);
    const auto [a, b, c, d] = random.words;
    return gumbel(id & 2 ? (id & 1 ? d : c) : (id & 1 ? b : a));
  }
};

}  // namespace truewarp
