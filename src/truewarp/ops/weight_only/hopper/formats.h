// The formats are spread over several source files, so that they compile in parallel.
#pragma once

#include "../problem.cuh"

namespace truewarp::weight_only {

bool multiply_narrow_codes(const Call& call);
bool multiply_byte_codes(const Call& call);
bool multiply_float_codes(const Call& call);

}  // namespace truewarp::weight_only
