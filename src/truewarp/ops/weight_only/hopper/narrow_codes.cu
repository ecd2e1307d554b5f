#include "../decoders.cuh"
#include "formats.h"
#include "launch.cuh"

namespace truewarp::weight_only {

bool multiply_narrow_codes(const Call& call) {
  if (call.format == "uint4") return multiply_on_hopper<Uint4, 8, 16, 32, 64, 128>(call);
  return multiply_on_hopper<Uint2, 16, 128>(call);
}

}  // namespace truewarp::weight_only
