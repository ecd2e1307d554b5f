#include "formats.h"

namespace truewarp::weight_only {
namespace {

bool multiply(const Call& call) {
  const auto& format = call.format;
  if (format == "uint4" || format == "uint2") return multiply_narrow_codes(call);
  if (format == "int8" || format == "uint8") return multiply_byte_codes(call);
  return (format == "fp8" || format == "nvfp4" || format == "mxfp4") && multiply_float_codes(call);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_weight_only_linear, exported<multiply>);

}  // namespace truewarp::weight_only
