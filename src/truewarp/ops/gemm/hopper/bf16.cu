#include "kernel.cuh"

namespace truewarp::gemm {

Kernel bf16_kernel(StageShape shape) { return kernel_for<__nv_bfloat16>(shape); }

}  // namespace truewarp::gemm
