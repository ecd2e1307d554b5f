#include "kernel.cuh"

namespace truewarp::hopper {

template void launch_attention<__half>(Tensor, const Problem&, bool);

}  // namespace truewarp::hopper
