#pragma once

#include "../../weight_only/portable.cuh"
#include "../product.cuh"
#include "../steps.cuh"

namespace truewarp::gguf {

template <typename Format>
bool portably(const Call& call) {
  return weight_only::multiply_portably<Steps<Format>::template Decoder>(call);
}

}  // namespace truewarp::gguf
