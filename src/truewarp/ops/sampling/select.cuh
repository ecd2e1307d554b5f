// Finds the cut of top-k or top-p by radix selection, one digit of the key at a time. Counts and masses are
// integers, so the order in which the atomics land changes nothing.
#pragma once

#include "candidates.cuh"

namespace truewarp {

// All threads of the block call its methods together.
class Selector {
 public:
  static constexpr int kMaxNoted = 2560;

  struct Shared {
    // 64-bit weights in two halves, because only 32-bit additions to shared memory are native.
    uint32_t low_halves[kDigits], high_halves[kDigits];
    uint64_t notes[kMaxNoted];
    uint32_t noted;
    uint64_t warp_totals[kSamplerThreads / kWarpSize];
    struct {
      uint64_t digit, weight, still_needed;
    } boundary;
  };

  __device__ Selector(const Candidates& candidates, Shared& shared)
      : candidates_(candidates), shared_(shared) {}

  // The cut that keeps `count` tokens. It probably lies above `guess`.
  __device__ uint64_t top_k_cut(uint64_t guess, uint64_t count) {
    for (uint64_t floor = guess;; floor = kLowestKey) {
      const uint64_t cut = find_cut(floor, [&](uint64_t) { return count; }, [](uint64_t) { return 1; });
      if (cut != 0 || floor == kLowestKey) return Max{}(cut, floor);
    }
  }

  // The cut that keeps the share `top_p` of the mass above `floor`.
  __device__ uint64_t top_p_cut(uint64_t floor, float top_p) {
    const auto target = [&](uint64_t total) { return top_p_target(total, top_p); };
    return Max{}(find_cut(floor, target, [&](uint64_t key) { return candidates_.mass(value_of(key)); }),
                 floor);
  }

 private:
  static constexpr int kThreadDigits = kDigits / kSamplerThreads;

  // Returns a cut, not below `floor`, that keeps the fewest keys whose weights reach `target(their total)`,
  // or 0 if all together fall short.
  template <typename Target, typename Weight>
  __device__ __forceinline__ uint64_t find_cut(uint64_t floor, Target target, Weight weight_of) {
    uint64_t low = 0, high = kHighestKey, needed = 0;
    for (int shift = 64 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
      for (int digit = threadIdx.x; digit < kDigits; digit += kSamplerThreads) {
        shared_.low_halves[digit] = shared_.high_halves[digit] = 0;
      }
      __syncthreads();
      for_each_key(Max{}(low, floor), high,
                   [&](uint64_t key) { add_weight((key - low) >> shift, weight_of(key)); });
      __syncthreads();

      // Each thread takes a few digits, from the best down.
      const int upper = kDigits - 1 - kThreadDigits * threadIdx.x;
      uint64_t weights[kThreadDigits], own = 0;
#pragma unroll
      for (int i = 0; i < kThreadDigits; ++i) own += weights[i] = weight(upper - i);
      uint64_t total, before = sum_of_earlier_threads(own, total);
      if (needed == 0) needed = target(total);
      if (needed > total) return 0;
#pragma unroll
      for (int i = 0; i < kThreadDigits; before += weights[i++]) {
        if (before < needed && needed <= before + weights[i]) {
          shared_.boundary = {static_cast<uint64_t>(upper - i), weights[i], needed - before};
        }
      }
      __syncthreads();

      low += shared_.boundary.digit << shift;
      high = low + ((uint64_t{1} << shift) - 1);
      needed = shared_.boundary.still_needed;
      if (shift == 0 || needed == shared_.boundary.weight) return Max{}(low, floor);
    }
  }

  // Calls `visit(key)` for the tokens whose keys lie from `low` to `high`. A pass over the logits notes the
  // keys that it meets, and if they fit, later passes over a part of that range read only those.
  template <typename Visit>
  __device__ __forceinline__ void for_each_key(uint64_t low, uint64_t high, Visit visit) {
    if (low >= noted_low_ && high <= noted_high_) {
#pragma unroll 1
      for (int index = threadIdx.x; index < shared_.noted; index += kSamplerThreads) {
        const uint64_t key = shared_.notes[index];
        if (key >= low && key <= high) visit(key);
      }
      return;
    }
    if (threadIdx.x == 0) shared_.noted = 0;
    const bool may_fit = low > kLowestKey || high < kHighestKey;
    candidates_.for_each_key(low, high, [&](uint64_t key) {
      visit(key);
      const uint32_t index = may_fit ? atomicAdd(&shared_.noted, 1u) : kMaxNoted;
      if (index < kMaxNoted) shared_.notes[index] = key;
    });
    noted_low_ = low;
    noted_high_ = may_fit && shared_.noted <= kMaxNoted ? high : 0;
  }

  __device__ void add_weight(int digit, uint64_t weight) {
    if (weight == 0) return;
    const uint32_t low = weight;
    const bool carry = atomicAdd(&shared_.low_halves[digit], low) + low < low;
    const uint32_t high = (weight >> 32) + carry;
    if (high != 0) atomicAdd(&shared_.high_halves[digit], high);
  }

  __device__ uint64_t weight(int digit) const {
    return uint64_t{shared_.high_halves[digit]} << 32 | shared_.low_halves[digit];
  }

  __device__ uint64_t sum_of_earlier_threads(uint64_t value, uint64_t& total) {
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    uint64_t running = value;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint64_t earlier = __shfl_up_sync(kWholeWarp, running, distance);
      if (lane >= distance) running += earlier;
    }
    if (lane == kWarpSize - 1) shared_.warp_totals[warp] = running;
    __syncthreads();
    const uint64_t warp_total = lane < kSamplerThreads / kWarpSize ? shared_.warp_totals[lane] : 0;
    total = warp_reduce(warp_total, Sum{});
    return warp_reduce(lane < warp ? warp_total : 0, Sum{}) + running - value;
  }

  const Candidates& candidates_;
  Shared& shared_;
  uint64_t noted_low_ = 0, noted_high_ = 0;  // The range of keys that the notes hold in full.
};

}  // namespace truewarp
