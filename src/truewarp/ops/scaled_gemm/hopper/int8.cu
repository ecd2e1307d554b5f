#include "kernel.cuh"

namespace truewarp::scaled_gemm {

template Kernel find_kernel<false, Scaling::kAtEnd>(int);

}  // namespace truewarp::scaled_gemm
