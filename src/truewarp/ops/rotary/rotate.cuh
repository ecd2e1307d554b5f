// A thread rotates eight pairs of a head's channels, for every operator that does so. The pairs fill two
// packs: side by side if they are interleaved, and otherwise one in each half of the rotated channels.
#pragma once

#include "truewarp/cuda/teams.cuh"

namespace truewarp {

// In a large grid a thread takes the same pairs of a group of heads. They share one read of the table, which
// waits for the position, and together they keep enough bytes in flight to cover that wait.
constexpr int kBulkHeads = 2;

// A last group that is short repeats its last head, so load all of a group before storing any.
template <int kHeads>
__device__ __forceinline__ uint32_t head_in_group(uint32_t group, int index, uint32_t heads) {
  return kHeads == 1 ? group : min(group * kHeads + index, heads - 1);
}

struct Angles {
  Floats cos, sin;
};

class AngleTable {
 public:
  explicit AngleTable(Tensor cos_sin) : rows_(cos_sin), positions_(cos_sin.size(0)) {}

  TW_INLINE int64_t pairs() const { return rows_.width() >> 1; }
  bool is_whole() const { return in_whole_packs(rows_) && pairs() % kPackSize == 0; }

  // The angles of a share of the pairs, which at a position outside the table are NaN.
  template <bool kWhole>
  __device__ Angles at(uint64_t position, Share<1, kWhole> share) const {
    const bool known = position < positions_;
    const Row<float> row = rows_.row(known ? position : 0);
    const Pack<float> cosines = share.load(row.slice(0, pairs()))[0];
    const Pack<float> sines = share.load(row.slice(pairs(), pairs()))[0];
    scheduling_fence();
    Angles angles{widen(cosines), widen(sines)};
#pragma unroll
    for (float& cos : angles.cos.values) cos = known ? cos : NAN;
    return angles;
  }

 private:
  RowArray<float, 1> rows_;
  uint64_t positions_;
};

// The channels of a share of a head's `pairs`.
template <bool kInterleaved, bool kWhole>
struct PairShare {
  Share<1, kWhole> own;
  int64_t pairs;

  template <typename T>
  __device__ void locate(const Row<T>& head) const {
    share(0).locate(part(head, 0));
    share(1).locate(part(head, 1));
  }

  template <typename T>
  __device__ Packs<T, 2> load(const Row<T>& head) const {
    return {share(0).load(part(head, 0))[0], share(1).load(part(head, 1))[0]};
  }

  template <typename T>
  __device__ void store(const Row<T>& head, const Packs<T, 2>& packs) const {
    share(0).store(part(head, 0), {packs[0]});
    share(1).store(part(head, 1), {packs[1]});
  }

  // Copies the pack with the same index among the channels that are not rotated.
  template <typename T>
  __device__ void copy_rest(const Row<T>& head, const Row<T>& out) const {
    const int64_t rest = head.width - 2 * pairs;
    if (own.column < rest) own.store(out.slice(2 * pairs, rest), own.load(head.slice(2 * pairs, rest)));
  }

 private:
  __device__ Share<1, kWhole> share(int index) const {
    return {kInterleaved ? 2 * own.column + index * kPackSize : own.column, 0};
  }

  template <typename T>
  __device__ Row<T> part(const Row<T>& head, int index) const {
    return kInterleaved ? head.slice(0, 2 * pairs) : head.slice(index * pairs, pairs);
  }
};

template <bool kInterleaved, typename T>
__device__ __forceinline__ Packs<T, 2> rotated(const Packs<T, 2>& packs, const Angles& angles) {
  Floats values[2] = {widen(packs[0]), widen(packs[1])};
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    float& first = kInterleaved ? values[2 * i / kPackSize][2 * i % kPackSize] : values[0][i];
    float& second = kInterleaved ? values[2 * i / kPackSize][2 * i % kPackSize + 1] : values[1][i];
    const float a = first, b = second;
    first = fmaf(a, angles.cos[i], -(b * angles.sin[i]));
    second = fmaf(b, angles.cos[i], a * angles.sin[i]);
  }
  return {round_to<T>(values[0]), round_to<T>(values[1])};
}

}  // namespace truewarp
