#include "../decoders.cuh"
#include "formats.h"
#include "launch.cuh"

namespace truewarp::weight_only {

bool multiply_float_codes(const Call& call) {
  if (call.format == "fp8") return multiply_on_hopper<Fp8, 16, 64, 128>(call);
  if (call.format == "nvfp4") return multiply_on_hopper<Nvfp4, 16, 128>(call);
  return multiply_on_hopper<Mxfp4, 16, 128>(call);
}

}  // namespace truewarp::weight_only
