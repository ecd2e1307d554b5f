// Each format's products. They are instantiated in several source files, which compile in parallel.
#pragma once

#include "../weight_only/problem.cuh"
#include "formats.h"

namespace truewarp::gguf {

using weight_only::Call;

// Both return false if they cannot address the operands.
template <typename Format>
bool on_hopper(const Call& call);
template <typename Format>
bool portably(const Call& call);

}  // namespace truewarp::gguf
