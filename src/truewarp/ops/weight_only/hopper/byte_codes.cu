#include "../decoders.cuh"
#include "formats.h"
#include "launch.cuh"

namespace truewarp::weight_only {

bool multiply_byte_codes(const Call& call) {
  if (call.format == "int8") return multiply_on_hopper<Int8, 16, 64, 128>(call);
  return multiply_on_hopper<Uint8, 16, 64, 128>(call);
}

}  // namespace truewarp::weight_only
