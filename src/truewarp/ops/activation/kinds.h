// The activation functions by name, for the kernels of every device.
#pragma once

#include <tvm/ffi/string.h>

#include <type_traits>

#include "truewarp/tensors.h"

namespace truewarp {

enum class Kind { kSilu, kGelu, kGeluTanh, kClampedSwiglu };

// All but exact GELU are x * sigmoid(y). This gives y. For tanh GELU, (1 + tanh(u)) / 2 = sigmoid(2u),
// which unlike the left side does not cancel for negative x.
template <Kind kKind, typename Value>
TW_INLINE Value sigmoid_argument(Value x) {
  if constexpr (kKind == Kind::kGeluTanh) return x * (1.5957691216057308f + 0.07135481627260025f * (x * x));
  return kKind == Kind::kClampedSwiglu ? x * 1.702f : x;
}

template <Kind kKind>
TW_INLINE float sigmoid_argument_slope(float x) {
  if constexpr (kKind == Kind::kGeluTanh) return 1.5957691216057308f + 3 * 0.07135481627260025f * (x * x);
  return kKind == Kind::kClampedSwiglu ? 1.702f : 1.0f;
}

// Calls `body` with the named kind as a compile-time constant.
template <typename Body>
void switch_kind(const tvm::ffi::String& name, Body&& body) {
  if (name == "silu") return body(std::integral_constant<Kind, Kind::kSilu>{});
  if (name == "gelu") return body(std::integral_constant<Kind, Kind::kGelu>{});
  if (name == "gelu_tanh") return body(std::integral_constant<Kind, Kind::kGeluTanh>{});
  if (name == "clamped_swiglu") return body(std::integral_constant<Kind, Kind::kClampedSwiglu>{});
  TVM_FFI_THROW(ValueError) << "unknown activation " << name;
}

}  // namespace truewarp
