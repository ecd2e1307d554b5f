// A surveyed row as one block sees it: its tokens in order of preference, without sorting them.
//
// Each token has a unique 64-bit key, and a larger key is a better token:
//
//     63        53 52                        0
//     [ closeness ][ the rank of its logit   ]
//
// Closeness falls by 32 for each halving of mass from the best token's. It repeats what the logit says, but
// spreads the tokens evenly over a first histogram, which a float's exponent would not. Top-k and top-p then
// come down to one key, the cut, at or above which tokens stay.
//
// All threads of the block call the methods that loop or reduce together.
#pragma once

#include "survey.cuh"

namespace truewarp {

constexpr int kSamplerThreads = 512;
constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;
constexpr uint64_t kLowestKey = 1, kHighestKey = ~uint64_t{0};
constexpr int kUndecided = -1;  // In place of a token, from a shortcut that does not apply.

template <typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine) {
  return team_reduce(value, combine, kSamplerThreads);
}

// Each thread offers a number of `kBits` bits. Returns a floor that at least `fewest` of them reach, and, if
// ties allow, at most `most`. It is 0 if nothing higher will do.
template <int kBits, typename Number>
__device__ __forceinline__ Number floor_of_largest(Number own, int fewest, int most) {
  Number floor = 0;
#pragma unroll 1
  for (Number bit = Number{1} << (kBits - 1); bit != 0; bit >>= 1) {
    const int count = __syncthreads_count(own >= (floor | bit));
    if (count < fewest) continue;
    floor |= bit;
    if (count <= most) break;
  }
  return floor;
}

// The groups from `begin` up to `end`.
struct GroupRange {
  int begin, end;
};

class Candidates {
 public:
  // The block's dynamic shared memory lists groups.
  static size_t shared_bytes(int groups) { return groups * sizeof(uint16_t); }

  // `request` is in shared memory. The first barrier in here publishes it.
  __device__ Candidates(const Request& request, const Group* groups, int group_count)
      : request_(request), groups_(groups), group_count_(group_count) {
    uint64_t best = 0;
#pragma unroll 4
    for (int index = threadIdx.x; index < group_count; index += kSamplerThreads) {
      best = Max{}(best, groups[index].best);
    }
    best_ = block_reduce(best, Max{});
    estimator_ = {value_of(best_), temperature()};
  }

  __device__ const Request& request() const { return request_; }
  __device__ uint64_t best() const { return best_; }
  __device__ bool is_empty() const { return value_of(best_) == -INFINITY; }
  __device__ GroupRange all_groups() const { return {0, group_count_}; }
  __device__ const Estimator& estimator() const { return estimator_; }
  __device__ float score(float logit) const { return relative_score(logit, value_of(best_), temperature()); }

  // 0 for a score that is NaN.
  __device__ uint64_t mass(float logit) const { return fmaxf(expf(score(logit)), 0.0f) * kUnitMass; }

  __device__ uint64_t rank(int id) const { return rank_of(request_.logits[id], id); }

  // 0 for NaN and -inf.
  __device__ uint64_t key(float logit, int id) const {
    const uint32_t closeness =
        kDigits - 1 - static_cast<uint32_t>(fminf(fmaxf(distance(logit), 0.0f), kDigits - 1));
    return logit > -INFINITY ? uint64_t{closeness} << (64 - kDigitBits) | rank_of(logit, id) : 0;
  }

  __device__ uint64_t key(uint64_t rank) const { return key(value_of(rank), id_of(rank)); }

  // Calls `visit(summary)` once for each group, on some thread.
  template <typename Visit>
  __device__ __forceinline__ void for_each_group(GroupRange range, Visit visit) const {
#pragma unroll 1
    for (int index = range.begin + threadIdx.x; index < range.end; index += kSamplerThreads) {
      visit(Group(groups_[index]));
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_group(Visit visit) const {
    for_each_group(all_groups(), visit);
  }

  // Calls `visit(first id, logits)` for each pack of the groups that are `wanted(summary)`, in no fixed
  // order. A warp takes `kBatch` groups at a time. What lies past the row's end is -inf.
  template <int kBatch, typename Wanted, typename Visit>
  __device__ __forceinline__ void for_each_pack(GroupRange range, Wanted wanted, Visit visit) const {
    constexpr int kWarps = kSamplerThreads / kWarpSize;
    const int count = list_groups(range, wanted), own = threadIdx.x % kWarpSize * kPackSize;
    const AnyRow logits = request_.logits;
    for (int next = threadIdx.x / kWarpSize; next < count; next += kBatch * kWarps) {
      const auto first = [&](int b) { return list()[next + b * kWarps] * kGroupSize + own; };
      const auto exists = [&](int b) { return next + b * kWarps < count; };
      AnyRow::Bytes bytes[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (exists(b)) bytes[b] = logits.fetch(first(b));
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (exists(b)) visit(first(b), logits.unpack(bytes[b], first(b)));
      }
    }
    __syncthreads();  // The next call overwrites the list.
  }

  // Calls `visit(id, logit)` for the tokens that pass `screen(first id, logits)`, which returns a bit for
  // each token of a pack. Few pass as a rule, so only the screen is unrolled, which keeps the code small.
  template <int kBatch, typename Wanted, typename Screen, typename Visit>
  __device__ __forceinline__ void for_each_token(Wanted wanted, Screen screen, Visit visit) const {
    for_each_pack<kBatch>(all_groups(), wanted, [&](int first, const Floats& logits) {
      for (uint32_t passed = screen(first, logits); passed != 0; passed &= passed - 1) {
        const int index = __ffs(passed) - 1;
        float logit = logits[0];
#pragma unroll
        for (int i = 1; i < kPackSize; ++i) logit = i == index ? logits[i] : logit;
        visit(first + index, logit);
      }
    });
  }

  // Calls `visit(key)` for the tokens whose keys lie from `low`, which is at least 1, to `high`.
  template <typename Visit>
  __device__ __forceinline__ void for_each_key(uint64_t low, uint64_t high, Visit visit) const {
    // A token passes unless a comparison holds, and none with NaN does.
    const int lowest = low >> (64 - kDigitBits), highest = high >> (64 - kDigitBits);
    const float too_far = lowest > 0 ? kDigits - lowest : NAN, too_near = kDigits - 1 - highest;
    const auto reaches_low = [&](const Group& group) { return key(group.best) >= low; };
    const auto near_range = [&](int, const Floats& logits) {
      uint32_t passed = 0;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float away = distance(logits[i]);
        passed |= !(away >= too_far || away < too_near) << i;
      }
      return passed;
    };
    for_each_token<4>(reaches_low, near_range, [&](int id, float logit) {
      const uint64_t found = key(logit, id);
      if (found >= low && found <= high) visit(found);
    });
  }

 private:
  __device__ float temperature() const { return request_.filters.temperature; }

  __device__ float distance(float logit) const { return -32.0f * estimator_.log2_mass(logit); }

  static __device__ uint16_t* list() {
    extern __shared__ uint16_t listed_groups[];
    return listed_groups;
  }

  template <typename Wanted>
  __device__ __forceinline__ int list_groups(GroupRange range, Wanted wanted) const {
    __shared__ int count;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    for_each_group(range, [&](const Group& group) {
      if (wanted(group)) list()[atomicAdd(&count, 1)] = id_of(group.best) / kGroupSize;
    });
    __syncthreads();
    return count;
  }

  const Request& request_;
  const Group* groups_;
  int group_count_;
  Estimator estimator_;
  uint64_t best_;
};

}  // namespace truewarp
