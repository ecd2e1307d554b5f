// All that the choice of a row's token depends on, in a form that is the same for every dtype and layout.
#pragma once

#include <type_traits>

#include "rules.h"
#include "truewarp/cuda/shares.cuh"

namespace truewarp {

// A row that carries its dtype as a value, so that code which seldom loads from it is compiled only once.
class AnyRow {
 public:
  AnyRow() = default;

  template <typename T>
  __device__ explicit AnyRow(const Row<T>& row)
      : data_(row.data),
        step_(row.step),
        width_(row.width),
        whole_width_(row.aligned ? row.width / kPackSize * kPackSize : 0),
        dtype_(dtype_of<T>) {}

  __device__ float operator[](int id) const {
    if (dtype_ == Dtype::kFloat) return static_cast<const float*>(data_)[id * step_];
    if (dtype_ == Dtype::kHalf) return static_cast<float>(static_cast<const __half*>(data_)[id * step_]);
    return static_cast<float>(static_cast<const __nv_bfloat16*>(data_)[id * step_]);
  }

  // A pack is loaded in two steps, so that several can be in flight. `fetch` starts to load its bytes if they
  // are whole vectors, and `unpack` makes logits of them, with -inf past the row's end.
  using Bytes = Pack<float>;

  __device__ Bytes fetch(int first) const {
    Bytes bytes = {};
    if (is_whole(first)) bytes.vectors[0] = vectors(first)[0];
    if (is_whole(first) && dtype_ == Dtype::kFloat) bytes.vectors[1] = vectors(first)[1];
    return bytes;
  }

  __device__ Floats unpack(Bytes bytes, int first) const {
    if (!is_whole(first)) {
#pragma unroll 1
      for (int id = first; id < first + kPackSize; ++id) shift(bytes, id < width_ ? (*this)[id] : -INFINITY);
      return widen(bytes);
    }
    if (dtype_ == Dtype::kFloat) return widen(bytes);
    if (dtype_ == Dtype::kHalf) return widen(Pack<__half>{bytes.vectors[0]});
    return widen(Pack<__nv_bfloat16>{bytes.vectors[0]});
  }

 private:
  enum class Dtype { kFloat, kHalf, kBFloat };

  template <typename T>
  static constexpr Dtype dtype_of = std::is_same_v<T, float>    ? Dtype::kFloat
                                    : std::is_same_v<T, __half> ? Dtype::kHalf
                                                                : Dtype::kBFloat;

  __device__ bool is_whole(int first) const { return first < whole_width_; }

  __device__ const uint4* vectors(uint32_t first) const {
    return static_cast<const uint4*>(data_) + (dtype_ == Dtype::kFloat ? first / 4 : first / 8);
  }

  const void* data_;
  int64_t step_;
  int width_, whole_width_;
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

// Where a row's settings lie. With that known beforehand, their loads need no branches and overlap each
// other.
class StoredSettings {
 public:
  __device__ StoredSettings(const Settings& settings, int64_t row)
      : seed_(locate(settings.seeds, row)),
        position_(locate(settings.positions, row)),
        top_k_(locate(settings.top_k, row)),
        temperature_(locate(settings.temperature, row)),
        top_p_(locate(settings.top_p, row)),
        min_p_(locate(settings.min_p, row)) {}

  template <typename T>
  __device__ Request request(const Row<T>& logits) const {
    const Filters filters = Filters::of(*temperature_, top_k_.load().value(), *top_p_, *min_p_, logits.width);
    return {AnyRow(logits), filters, seed_.load().value(), position_.load().value()};
  }

 private:
  static __device__ StoredIndex locate(const Indices& setting, int64_t row) {
    return {setting.any_address(row), setting.is_narrow()};
  }
  static __device__ const float* locate(const PerRow<float>& setting, int64_t row) {
    return static_cast<const float*>(setting.any_address(row));
  }

  StoredIndex seed_, position_, top_k_;
  const float *temperature_, *top_p_, *min_p_;
};

}  // namespace truewarp
