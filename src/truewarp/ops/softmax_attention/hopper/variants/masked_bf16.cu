#include "../kernel.cuh"

namespace truewarp::hopper {

template void launch_attention<__nv_bfloat16, true>(Tensor, const Problem&, bool);

}  // namespace truewarp::hopper
