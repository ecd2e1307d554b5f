#include "kernel.cuh"

namespace truewarp::gemm {

Kernel fp16_kernel(StageShape shape) { return kernel_for<__half>(shape); }

}  // namespace truewarp::gemm
