#include "coded_kernel.cuh"

namespace truewarp::hopper {

template void launch_coded<__nv_bfloat16>(Tensor, const CodedProblem&, bool);

}  // namespace truewarp::hopper
