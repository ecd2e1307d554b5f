// The commonest call of `rms_norm` is recognised here, because Python takes as long over that as a launch
// does.
#pragma once

#include <cmath>

#include "truewarp/tensors.h"

namespace truewarp {

// True only for arguments that would pass the checks in Python, which any others then go through. `out` was
// made like `x`, and so may have its order of strides.
inline bool is_usual_norm(Tensor x, Tensor weight, double eps, double weight_offset, Tensor out) {
  const DLDataType dtype = x.dtype();
  const bool is_float = dtype.code == kDLBfloat || (dtype.code == kDLFloat && dtype.bits <= 32);
  const bool alike = weight.dtype().code == dtype.code && weight.dtype().bits == dtype.bits &&
                     weight.device().device_type == x.device().device_type &&
                     weight.device().device_id == x.device().device_id;
  const bool fits = x.ndim() > 0 && weight.ndim() == 1 && weight.size(0) == x.size(-1) && out.IsContiguous();
  return is_float && alike && fits && eps >= 0 && std::isfinite(eps) && std::isfinite(weight_offset);
}

}  // namespace truewarp
