// For a kernel whose inner loop never sees the output's dtype, so that one instance serves all three.
#pragma once

#include "truewarp/cuda/packs.cuh"

namespace truewarp {

// A matrix, or a vector as its one row, of bf16, fp16 or fp32 with any strides.
struct AnyFloats {
  enum class Type { kBFloat16, kFloat16, kFloat32 };

  AnyFloats() = default;
  explicit AnyFloats(const MaybeTensor& tensor)
      : AnyFloats(tensor.has_value() ? AnyFloats(tensor.value()) : AnyFloats()) {}
  explicit AnyFloats(Tensor tensor)
      : data(tensor.data_ptr()),
        row_stride(tensor.ndim() > 1 ? tensor.stride(0) : 0),
        step(tensor.stride(-1)),
        type(tensor.dtype().code == kDLBfloat ? Type::kBFloat16
             : tensor.dtype().bits == 16      ? Type::kFloat16
                                              : Type::kFloat32) {}

  // Calls `body` with the first element's address in its own type.
  template <typename Body>
  __device__ __forceinline__ void visit(Body body) const {
    if (type == Type::kBFloat16) return body(static_cast<__nv_bfloat16*>(data));
    if (type == Type::kFloat16) return body(static_cast<__half*>(data));
    body(static_cast<float*>(data));
  }

  // A vector that was left out holds zeros.
  __device__ __forceinline__ float operator[](int64_t column) const {
    float value = 0.0f;
    if (data) visit([&](auto* first) { value = static_cast<float>(first[column * step]); });
    return value;
  }

  void* data = nullptr;
  int64_t row_stride = 0, step = 0;
  Type type = Type::kFloat32;
};

}  // namespace truewarp
