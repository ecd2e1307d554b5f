// Finds the k-th best score by radix selection. Counts are integers, so the order of the atomics is harmless.
#pragma once

#include <cfloat>

#include "scan.cuh"
#include "truewarp/cuda/cluster.cuh"

namespace truewarp::selection {

constexpr float kLowestScore = -FLT_MAX;
constexpr uint32_t kAllTies = UINT32_MAX;

// Keeps all scores above `score`, and the first `ties` that equal it.
struct Cut {
  float score;
  uint32_t ties;
};

// Integers in the order of scores of type T. Those of NaNs lie beyond those of the infinities.
template <typename T>
struct Keys {
  // The low bits of a float that T does not have.
  static constexpr int kDropped = std::is_same_v<T, float> ? 0 : std::is_same_v<T, __half> ? 13 : 16;

  // Adding zero turns -0 into +0, so that equal scores have equal keys.
  static __device__ uint32_t of(float score) {
    const int32_t bits = __float_as_int(score + 0.0f);
    return (bits ^ (bits >> 31 | 0x80000000u)) >> kDropped;
  }

  static __device__ float score(uint32_t key) {
    return __uint_as_float(key << kDropped >> 31 ? key << kDropped ^ 0x80000000u : ~key << kDropped);
  }
};

// All threads of a block, of which there are at least `kDigits`, call its methods together.
template <typename T>
class Selector {
 public:
  // Few enough digits for one warp to search, since a block's time goes with the instructions of all its
  // warps.
  static constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;

  struct Shared {
    // One is cleared while the other blocks of the cluster may still read the other.
    alignas(uint4) uint32_t counts[2][kDigits];
    struct {
      uint32_t digit, count, still_needed;
    } boundary;
  };

  __device__ explicit Selector(Shared& shared) : shared_(shared) {
    if (threadIdx.x < kDigits) shared.counts[0][threadIdx.x] = 0;
    __syncthreads();
  }

  // Finds the cut that keeps `needed` scores, or at most `slack` more, and returns false if too few reach
  // `floor`. `for_each(visit)` gives their keys, which are the cluster's if `kAcrossCluster`.
  template <bool kAcrossCluster, typename ForEach>
  __device__ __forceinline__ bool find_cut(float floor, uint32_t needed, uint32_t slack, Cut& cut,
                                           ForEach for_each) {
    uint32_t low = Keys<T>::of(floor), span = Keys<T>::of(INFINITY) - low;
    // The cut is seldom far above a real floor, so the first digits are fine, and the last takes all the
    // rest.
    int shift = (floor == kLowestScore ? 32 : 24) - kDigitBits - Keys<T>::kDropped;
    while (true) {
      uint32_t* const counts = shared_.counts[turn_];
      turn_ ^= 1;
      for_each([&](uint32_t key) {
        if (key - low <= span) atomicAdd(&counts[min((key - low) >> shift, kDigits - 1u)], 1u);
      });
      kAcrossCluster ? Cluster::sync() : __syncthreads();
      if (threadIdx.x < kDigits) shared_.counts[turn_][threadIdx.x] = 0;
      if (threadIdx.x < kWarpSize) find_boundary<kAcrossCluster>(counts, needed);
      __syncthreads();

      const auto [digit, count, still_needed] = shared_.boundary;
      if (count == 0) return false;
      low += digit << shift;
      span = min(span - (digit << shift), digit == kDigits - 1 ? UINT32_MAX : (1u << shift) - 1);
      needed = still_needed;
      if (count - needed <= slack || span == 0) {
        cut = {Keys<T>::score(low), span == 0 ? needed : kAllTies};
        return true;
      }
      shift = max(32 - __clz(span) - kDigitBits, 0);
    }
  }

 private:
  // Each lane takes a few digits, from the best down.
  template <bool kAcrossCluster>
  __device__ __forceinline__ void find_boundary(uint32_t* counts, uint32_t needed) {
    constexpr int kOwn = kDigits / kWarpSize;
    const uint32_t first = kDigits - kOwn * (threadIdx.x + 1);
    uint32_t joined[kOwn] = {}, own = 0;
#pragma unroll 4
    for (int rank = 0; rank < (kAcrossCluster ? Cluster::size() : 1); ++rank) {
      const auto* vectors =
          reinterpret_cast<uint4*>((kAcrossCluster ? Cluster::in_block(rank, counts) : counts) + first);
      const uint4 lower = vectors[0], upper = vectors[1];
      const uint32_t read[kOwn] = {lower.x, lower.y, lower.z, lower.w, upper.x, upper.y, upper.z, upper.w};
#pragma unroll
      for (int i = 0; i < kOwn; ++i) joined[i] += read[i];
    }
#pragma unroll
    for (uint32_t count : joined) own += count;
    auto [before, total] = warp_prefix(own);
    if (total < needed && threadIdx.x == 0) shared_.boundary = {};
#pragma unroll
    for (int i = kOwn - 1; i >= 0; before += joined[i--]) {
      if (before < needed && needed <= before + joined[i])
        shared_.boundary = {first + i, joined[i], needed - before};
    }
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace truewarp::selection
