#include "../kernel.cuh"

namespace truewarp::hopper {

template void launch_attention<__half, true>(Tensor, const Problem&, bool);

}  // namespace truewarp::hopper
