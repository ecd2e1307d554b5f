// The activation functions on a GPU, for every kernel that applies one. T is the type of the result.
#pragma once

#include "kinds.h"
#include "truewarp/cuda/approximate.cuh"

namespace truewarp {

constexpr float kLog2E = 1.4426950408889634f;

// The standard normal distribution function. Unlike 1 + erf, neither form cancels for negative x.
template <typename T>
__device__ __forceinline__ float normal_cdf(float x) {
  if constexpr (sizeof(T) > 2) {
    return 0.5f * erfcf(x * -0.70710678118654752f);
  } else {
    // erfcf would make the kernel compute-bound. This is cdf(-|x|) * e^(x²/2) / t as a minimax polynomial
    // in t, with a relative error of 7e-6 until the tail underflows: a 70th of an fp16 ulp at most.
    const float t = fast_reciprocal(fabsf(x) + 4.5f);
    constexpr float kCoefficients[] = {-375.081787f, 102.553268f, 2.12780643f, 2.01525235f, 0.39544934f};
    float ratio = 2013.0835f;
#pragma unroll
    for (float coefficient : kCoefficients) ratio = fmaf(ratio, t, coefficient);
    const float tail = ratio * t * fast_exp2(x * x * (-0.5f * kLog2E));
    return x < 0.0f ? tail : 1.0f - tail;
  }
}

template <Kind kKind, typename T>
__device__ __forceinline__ float activate(float x) {
  if constexpr (kKind == Kind::kGelu) {
    return x * normal_cdf<T>(x);
  } else if constexpr (sizeof(T) == 2) {
    return x * fast_reciprocal(1.0f + fast_exp2(sigmoid_argument<kKind>(x) * -kLog2E));
  } else {
    return x / (1.0f + expf(-sigmoid_argument<kKind>(x)));
  }
}

}  // namespace truewarp
