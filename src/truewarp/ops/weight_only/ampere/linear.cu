#include "../decoders.cuh"
#include "../portable.cuh"

namespace truewarp::weight_only {
namespace {

bool multiply(const Call& call) {
  if (call.format == "uint4") return multiply_portably<Uint4>(call);
  if (call.format == "uint2") return multiply_portably<Uint2>(call);
  if (call.format == "uint8") return multiply_portably<Uint8>(call);
  if (call.format == "int8") return multiply_portably<Int8>(call);
  if (call.format == "fp8") return multiply_portably<Fp8>(call);
  if (call.format == "nvfp4") return multiply_portably<Nvfp4>(call);
  return call.format == "mxfp4" && multiply_portably<Mxfp4>(call);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(weight_only_linear, exported<multiply>);

}  // namespace truewarp::weight_only
