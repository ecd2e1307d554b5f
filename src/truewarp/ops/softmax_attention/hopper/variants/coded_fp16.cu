#include "coded_kernel.cuh"

namespace truewarp::hopper {

template void launch_coded<__half>(Tensor, const CodedProblem&, bool);

}  // namespace truewarp::hopper
