// How kernels on every device see a tensor: as rows of any strides, or as one number for each row.
// Python has checked shapes, dtypes and devices before any of this runs.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/error.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define TW_INLINE __host__ __device__ __forceinline__
#else
#define TW_INLINE inline __attribute__((always_inline))
#endif

namespace truewarp {

using Tensor = tvm::ffi::TensorView;
using MaybeTensor = tvm::ffi::Optional<Tensor>;
using NumberOrTensor = tvm::ffi::AnyView;

constexpr int64_t kVectorBytes = 16;

TW_INLINE constexpr int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

TW_INLINE constexpr int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// Divides numbers below 2^31 by a multiplication and a shift (Granlund and Montgomery's method). A GPU has
// no instruction for integer division, and takes some twenty others.
class Divisor {
 public:
  Divisor() = default;

  // Zero counts as one: it comes from an empty tensor, which has no index to divide.
  explicit Divisor(uint32_t value) : value_(value > 0 ? value : 1) {
    while (uint64_t{1} << shift_ < value_) ++shift_;
    multiplier_ = (((uint64_t{1} << shift_) - value_) << 32) / value_ + 1;
  }

  friend TW_INLINE uint32_t operator/(uint32_t number, const Divisor& divisor) {
    return (static_cast<uint32_t>(uint64_t{number} * divisor.multiplier_ >> 32) + number) >> divisor.shift_;
  }
  friend TW_INLINE uint32_t operator%(uint32_t number, const Divisor& divisor) {
    return number - number / divisor * divisor.value_;
  }

 private:
  uint32_t value_ = 1, multiplier_ = 1, shift_ = 0;
};

// Maps the flat index of a position in a tensor's leading dimensions to its offset in elements.
class Layout {
 public:
  Layout() = default;

  Layout(Tensor tensor, int dimensions) {
    for (int dimension = dimensions - 1; dimension >= 0; --dimension) count_ *= tensor.size(dimension);
    if (count_ > INT32_MAX)
      TVM_FFI_THROW(ValueError) << "a tensor has " << count_ << " rows; the limit is 2^31 - 1";
    uint32_t sizes[kMaxRank];
    for (int dimension = dimensions - 1; dimension >= 0 && count_ > 0; --dimension) {
      const int64_t size = tensor.size(dimension), stride = tensor.stride(dimension);
      if (size == 1) continue;
      // Dimensions that continue each other merge, so that most tensors need no division at all.
      if (rank_ > 0 && stride == strides_[rank_ - 1] * sizes[rank_ - 1]) {
        sizes[rank_ - 1] *= size;
        continue;
      }
      if (rank_ == kMaxRank) {
        TVM_FFI_THROW(ValueError) << "a view has more than " << kMaxRank
                                  << " separately strided leading dimensions; make it contiguous";
      }
      sizes[rank_] = size;
      strides_[rank_++] = stride;
    }
    if (rank_ <= 1) return;
    for (int dimension = 0; dimension < rank_ && dimension < kMaxRank - 1; ++dimension)
      sizes_[dimension] = Divisor(sizes[dimension]);
  }

  TW_INLINE int64_t count() const { return count_; }

  TW_INLINE int64_t offset(uint32_t index) const {
    if (rank_ <= 1) return index * strides_[0];
    int64_t offset = 0;
    for (int dimension = 0; dimension < kMaxRank - 1; ++dimension) {
      offset += index % sizes_[dimension] * strides_[dimension];
      index = index / sizes_[dimension];
    }
    return offset + index * strides_[kMaxRank - 1];
  }

  bool strides_are_multiples_of(int64_t elements) const {
    for (int64_t stride : strides_) {
      if (stride % elements != 0) return false;
    }
    return true;
  }

 private:
  static constexpr int kMaxRank = 4;
  int64_t count_ = 1;
  int rank_ = 0;
  Divisor sizes_[kMaxRank - 1];  // Innermost first.
  int64_t strides_[kMaxRank] = {};
};

// `width` elements, `step` apart. If `aligned`, they are adjacent and start on a 16-byte boundary.
template <typename T>
struct Row {
  T* data;
  int64_t width;
  int64_t step;
  bool aligned;

  TW_INLINE T& operator[](int64_t column) const { return data[column * step]; }

  TW_INLINE Row slice(int64_t first, int64_t count) const {
    return {data + first * step, count, step, aligned && first * sizeof(T) % kVectorBytes == 0};
  }
};

// A tensor as rows along its last dimension. Row numbers count through the others in order.
template <typename T>
class Rows {
 public:
  Rows() = default;
  explicit Rows(Tensor tensor) : Rows(tensor, 0, tensor.size(-1)) {}
  explicit Rows(const MaybeTensor& tensor) : Rows(tensor.has_value() ? Rows(tensor.value()) : Rows()) {}

  // Only the `width` columns from `first` on.
  Rows(Tensor tensor, int64_t first, int64_t width) : layout_(tensor, tensor.ndim() - 1) {
    const int64_t step = width > 1 ? tensor.stride(-1) : 1;
    T* data = static_cast<T*>(tensor.data_ptr()) + first * tensor.stride(-1);
    const bool aligned = step == 1 && reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0 &&
                         layout_.strides_are_multiples_of(kVectorBytes / sizeof(T));
    first_ = {data, width, step, aligned};
  }

  // False for an optional tensor that was left out.
  TW_INLINE explicit operator bool() const { return first_.data != nullptr; }
  TW_INLINE int64_t count() const { return *this ? layout_.count() : 0; }
  TW_INLINE int64_t width() const { return first_.width; }
  TW_INLINE const Row<T>& first() const { return first_; }

  TW_INLINE Row<T> operator[](int64_t row) const {
    return {first_.data + layout_.offset(row), first_.width, first_.step, first_.aligned};
  }

 private:
  Layout layout_;
  Row<T> first_ = {};
};

// A tensor as rows with an index for each of its `kRank` other dimensions, which unlike `Rows` never needs
// a division. A tensor of fewer dimensions repeats along the first ones.
template <typename T, int kRank>
class RowArray {
 public:
  RowArray() = default;
  explicit RowArray(const MaybeTensor& tensor)
      : RowArray(tensor.has_value() ? RowArray(tensor.value()) : RowArray()) {}

  explicit RowArray(Tensor tensor) {
    const int64_t width = tensor.size(-1), step = width > 1 ? tensor.stride(-1) : 1;
    T* data = static_cast<T*>(tensor.data_ptr());
    first_ = {data, width, step, step == 1 && reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0};
    for (int dimension = 0; dimension < tensor.ndim() - 1; ++dimension) {
      const int64_t stride = tensor.size(dimension) > 1 ? tensor.stride(dimension) : 0;
      strides_[kRank + 1 - tensor.ndim() + dimension] = stride;
      first_.aligned &= stride * sizeof(T) % kVectorBytes == 0;
    }
  }

  TW_INLINE explicit operator bool() const { return first_.data != nullptr; }
  TW_INLINE int64_t width() const { return first_.width; }
  TW_INLINE const Row<T>& first() const { return first_; }

  template <typename... Index>
  TW_INLINE Row<T> row(Index... indices) const {
    static_assert(sizeof...(Index) == kRank);
    Row<T> found = first_;
    int dimension = 0;
    ((found.data += indices * strides_[dimension++]), ...);
    return found;
  }

 private:
  Row<T> first_ = {};
  int64_t strides_[kRank] = {};
};

// A tensor of any shape as a flat list of elements: one result for each row.
template <typename T>
class Elements {
 public:
  Elements() = default;
  explicit Elements(Tensor tensor)
      : layout_(tensor, tensor.ndim()), data_(static_cast<T*>(tensor.data_ptr())) {}
  explicit Elements(const MaybeTensor& tensor)
      : Elements(tensor.has_value() ? Elements(tensor.value()) : Elements()) {}

  TW_INLINE explicit operator bool() const { return data_ != nullptr; }
  TW_INLINE T& operator[](int64_t index) const { return data_[layout_.offset(index)]; }

 private:
  Layout layout_;
  T* data_ = nullptr;
};

// An index or a setting for each row: a tensor, or one number for all. T is float for an fp32 tensor,
// and int64_t for one of int32 or int64.
template <typename T>
class PerRow {
 public:
  PerRow() = default;
  explicit PerRow(Tensor tensor)
      : layout_(tensor, tensor.ndim()),
        data_(tensor.data_ptr()),
        narrow_(tensor.dtype().bits < 8 * sizeof(T)) {}

  explicit PerRow(NumberOrTensor value) {
    if (auto tensor = value.try_cast<Tensor>()) {
      *this = PerRow(*tensor);
    } else {
      number_ = value.cast<T>();
    }
  }

  TW_INLINE T operator[](int64_t row) const {
    if (data_ == nullptr) return number_;
    const int64_t offset = layout_.offset(row);
    return narrow_ ? static_cast<T>(static_cast<const int32_t*>(data_)[offset])
                   : static_cast<const T*>(data_)[offset];
  }

  // Only for a tensor. A narrow one holds int32.
  TW_INLINE bool is_narrow() const { return narrow_; }
  TW_INLINE const void* address(int64_t row) const {
    return static_cast<const char*>(data_) + layout_.offset(row) * (narrow_ ? sizeof(int32_t) : sizeof(T));
  }

  // For a tensor or a number. On a GPU this object must be part of a __grid_constant__ argument.
  TW_INLINE const void* any_address(int64_t row) const { return data_ ? address(row) : &number_; }

 private:
  Layout layout_;
  const void* data_ = nullptr;
  bool narrow_ = false;
  T number_ = 0;
};

using Indices = PerRow<int64_t>;

// Calls `body` with `flag` as a compile-time constant.
template <typename Body>
void switch_flag(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

// Calls `body` with a value of the device's C++ type for the tensor's dtype.
template <typename BFloat16, typename Float16, typename Body>
void switch_dtype(Tensor tensor, Body&& body) {
  const DLDataType dtype = tensor.dtype();
  if (dtype.code == kDLBfloat) return body(BFloat16{});
  if (dtype.code == kDLFloat && dtype.bits == 16) return body(Float16{});
  if (dtype.code == kDLFloat && dtype.bits == 32) return body(float{});
  TVM_FFI_THROW(TypeError) << "expected a bf16, fp16 or fp32 tensor";
}

}  // namespace truewarp
