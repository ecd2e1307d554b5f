#include "kernel.cuh"

namespace truewarp::scaled_gemm {

template Kernel find_kernel<true, Scaling::kByHalves>(int);

}  // namespace truewarp::scaled_gemm
