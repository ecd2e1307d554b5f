// Neither registers nor shared memory have room for the values of the segments folded so far, so each thread
// parks its own in global memory. They are marked to stay in the L2 cache while the keys stream past.
#pragma once

#include "problem.cuh"

namespace truewarp::hopper::latent {

class Parking {
 public:
  __device__ Parking(const Problem& problem, int half)
      : first_(problem.parked + (blockIdx.x * 2 + half) * (kRows * kHalfWidth / 4) +
               threadIdx.x % kWarpgroupSize) {}

  __device__ void store(int index, float4 vector) const {
    asm volatile(
        "st.global.L1::no_allocate.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(place(index)),
        "f"(vector.x), "f"(vector.y), "f"(vector.z), "f"(vector.w), "l"(kEvictLast)
        : "memory");
  }

  __device__ float4 load(int index, uint64_t policy = kEvictLast) const {
    float4 vector;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=f"(vector.x), "=f"(vector.y), "=f"(vector.z), "=f"(vector.w)
                 : "l"(place(index)), "l"(policy)
                 : "memory");
    return vector;
  }

  __device__ float4 load_for_last_time(int index) const {
    return load(index, static_cast<uint64_t>(Reuse::kNever));
  }

 private:
  static constexpr uint64_t kEvictLast = 0x14F0000000000000;

  __device__ float4* place(int index) const { return first_ + index * kWarpgroupSize; }

  float4* const first_;
};

}  // namespace truewarp::hopper::latent
