#include "kernel.cuh"

namespace truewarp::scaled_gemm {

template Kernel find_kernel<false, Scaling::kByHalves>(int);
template Kernel find_kernel<false, Scaling::kByColumns>(int);
template Kernel find_kernel<true, Scaling::kByColumns>(int);

}  // namespace truewarp::scaled_gemm
