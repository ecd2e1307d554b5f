#pragma once

#include "../../weight_only/hopper/launch.cuh"
#include "../product.cuh"
#include "../steps.cuh"

namespace truewarp::gguf {

// Each width of tile costs a second of compilation, so only the formats of the usual files have them all.
template <typename Format>
bool on_hopper(const Call& call) {
  if constexpr (std::is_same_v<Format, Q4_K> || std::is_same_v<Format, Q6_K>) {
    return weight_only::multiply_on_hopper<Steps<Format>::template Decoder, 8, 16, 32, 64, 128>(call);
  } else {
    return weight_only::multiply_on_hopper<Steps<Format>::template Decoder, 16, 128>(call);
  }
}

}  // namespace truewarp::gguf
