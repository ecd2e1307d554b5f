// The formats as decoders of the weight-only kernels (see weight_only/stream.cuh).
#pragma once

#include "../weight_only/problem.cuh"
#include "formats.h"
#include "q4_k.cuh"
#include "reader.cuh"

namespace truewarp::gguf {

template <typename Format>
struct Steps {
  template <typename T>
  class Decoder {
   public:
    static constexpr int kStepBytes = weight_only::kStep / Format::kColumns * Format::kBytes;
    static constexpr int kAlignment = std::min<int>(Format::kBytes & -Format::kBytes, kVectorBytes);

    __device__ Decoder(const uint8_t* bytes, int quarter, const void* book)
        : first_{bytes, static_cast<const uint8_t*>(book), quarter} {}

    __device__ __forceinline__ void decode(int group, uint32_t (&pairs)[4]) const {
      QuarterReader block = first_;
      block.block += 2 * group / Format::kParts * Format::kBytes;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 weights = weights_of<Format>(block, 2 * group % Format::kParts + half);
        pairs[2 * half] = round_pair<T>(weights.x, weights.y);
        pairs[2 * half + 1] = round_pair<T>(weights.z, weights.w);
      }
    }

   private:
    QuarterReader first_;
  };
};

template <>
struct Steps<Q4_K> {
  template <typename T>
  using Decoder = TunedQ4_K<T>;
};

}  // namespace truewarp::gguf
