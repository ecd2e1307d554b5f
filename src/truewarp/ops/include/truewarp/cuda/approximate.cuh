// The special function unit's own results. They are good to about 22 bits and take subnormal numbers as zero,
// which saves the library's three instructions around each.
#pragma once

#include <cuda_runtime.h>

namespace truewarp {

__device__ __forceinline__ float fast_exp2(float x) {
#ifdef __HIPCC__
  return exp2f(x);
#else
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

__device__ __forceinline__ float fast_log2(float x) {
#ifdef __HIPCC__
  return __log2f(x);
#else
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

__device__ __forceinline__ float fast_reciprocal(float x) {
#ifdef __HIPCC__
  return __fdividef(1.0f, x);
#else
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#endif
}

}  // namespace truewarp
