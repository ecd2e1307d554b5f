// An operand's scales, as the kernels of every device see them. reference.py gives the arithmetic.
#pragma once

#include <algorithm>

#include "truewarp/tensors.h"

namespace truewarp::scaled_gemm {

// FP8 sums leave the tensor cores' narrow accumulator at least this often.
constexpr int kLongestSpan = 128;

inline bool is_fp8(Tensor values) { return values.dtype().code != kDLInt; }

// How many products are summed before a scale is applied, or 0 for all of them.
inline int span_of(bool fp8, int x_group, int weight_group) {
  if (x_group && weight_group) return std::min(x_group, weight_group);
  return x_group ? x_group : weight_group ? weight_group : fp8 ? kLongestSpan : 0;
}

// One entry for each block of `rows` by `group` values, where a group of 0 is all of K.
template <typename T>
class Blocks {
 public:
  Blocks() = default;

  Blocks(Tensor tensor, int rows, int group)
      : data_(static_cast<const T*>(tensor.data_ptr())),
        expert_stride_(tensor.ndim() > 2 ? tensor.stride(0) : 0),
        row_stride_(tensor.stride(-2)),
        group_stride_(tensor.stride(-1)),
        rows_(rows),
        group_shift_(group ? __builtin_ctz(group) : kWholeRow) {}

  TW_INLINE explicit operator bool() const { return data_ != nullptr; }
  TW_INLINE bool has_groups() const { return group_shift_ != kWholeRow; }
  TW_INLINE int64_t row_stride() const { return row_stride_; }

  // Column k's entry is `offset(k)` further on.
  TW_INLINE const T* row(int expert, uint32_t row) const {
    return data_ + expert * expert_stride_ + row / rows_ * row_stride_;
  }
  TW_INLINE int64_t offset(uint32_t k) const { return (k >> group_shift_) * group_stride_; }
  TW_INLINE T at(int expert, uint32_t row, uint32_t k) const { return this->row(expert, row)[offset(k)]; }

 private:
  static constexpr int kWholeRow = 31;
  const T* data_ = nullptr;
  int64_t expert_stride_ = 0, row_stride_ = 0, group_stride_ = 0;
  Divisor rows_;
  int group_shift_ = kWholeRow;
};

struct Scales {
  Scales(Tensor x_scales, const MaybeTensor& x_zeros, Tensor weight_scales, int x_group, int weight_rows,
         int weight_group)
      : x(x_scales, 1, x_group), weight(weight_scales, weight_rows, weight_group) {
    if (x_zeros.has_value()) zeros = Blocks<int8_t>(x_zeros.value(), 1, x_group);
  }

  Blocks<float> x, weight;
  Blocks<int8_t> zeros;
};

}  // namespace truewarp::scaled_gemm
