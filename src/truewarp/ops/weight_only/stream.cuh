// Brings a warp's 16 rows of weights to shared memory, however they are aligned. Each warp has two stages of
// its own, so that none waits for another.
#pragma once

#include "step.cuh"

namespace truewarp::weight_only {

template <typename Decoder>
class WeightStream {
  static constexpr int kVector = kVectorBytes, kStepBytes = Decoder::kStepBytes;
  static constexpr bool kAligned = Decoder::kAlignment == kVector;
  static constexpr int kVectors = kStepVectors<Decoder>, kPitch = kRowPitch<Decoder>;
  // Eight lanes copy a row, so that they ask for whole cache lines.
  static constexpr int kTeam = 8, kTeams = kWarpSize / kTeam, kPasses = kWarpRows / kTeams;
  // If that leaves only a vector or two of each row, one more copy takes them all.
  static constexpr int kTail = kVectors % kTeam <= 2 ? kVectors % kTeam : 0, kBody = kVectors - kTail;

 public:
  static constexpr int kStageBytes = kWarpRows * kPitch;

  // Reads no memory. `rings` has room for every warp's.
  template <typename T>
  __device__ __forceinline__ WeightStream(const Problem<T>& problem, const Tile& tile, const Share& share,
                                          uint8_t* rings)
      : weights_(problem.weights),
        ring_(rings + share.warp * kStreamStages * kStageBytes),
        copies_left_(share.end_step - share.first_step),
        bytes_left_(weights_.row_bytes - share.first_step * kStepBytes),
        opener_(problem, tile, share) {
    const uint8_t* first = weights_.values.row(tile.expert, 0) + share.first_step * kStepBytes;
    const auto start = [&](int half, int index) {
      const uint32_t row = problem.weight_row(tile, share, half, index);
      return first + uint64_t{row} * static_cast<uint32_t>(weights_.values.row_stride);
    };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      sources_[pass] = start(pass / 2, pass % 2 * kTeams + lane() / kTeam) + own_offset();
    if constexpr (kTail > 0) sources_[kPasses] = start(lane() / 16, lane() / 2 % 8) + tail_offset();
#pragma unroll
    for (int half = 0; half < 2; ++half) skews_[half] = skew(start(half, lane() / 4));
    target_ = __cvta_generic_to_shared(ring_) + lane() / kTeam * kPitch + own_offset();
    // The compiler would rather work it out again in every step.
    asm volatile("" : "+r"(target_));
  }

  // Starts to bring the first step into the L2 cache.
  __device__ __forceinline__ void prefetch(const Share& share) const {
    if (own_offset() >= bytes_left_) return;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) prefetch_sector(sources_[pass]);
    opener_.prefetch(share);
  }

  __device__ __forceinline__ void start() {
    opener_.start();
    copy();
  }

  // The result lasts until the next call. This ring has no use for the slot of any other.
  __device__ __forceinline__ Step<Decoder> next(int /*slot*/ = 0) {
    asm volatile("cp.async.wait_group 0;" ::: "memory");
    __syncwarp();
    copy();
    return opener_.open(next_bytes(0), next_bytes(1));
  }

 private:
  static __device__ int own_offset() { return lane() % kTeam * kVector; }
  static __device__ int tail_offset() { return (kBody + lane() % 2) * kVector; }

  static __device__ int skew(const uint8_t* address) {
    return kAligned ? 0 : reinterpret_cast<uintptr_t>(address) % kVector;
  }

  __device__ __forceinline__ const uint8_t* next_bytes(int half) {
    const uint8_t* bytes = ring_ + stage_offset_ + (8 * half + lane() / 4) * kPitch + skews_[half];
    skews_[half] = (skews_[half] + kStepBytes) & (kVector - 1);
    return bytes;
  }

  // Calls `move` for this lane's vectors, with how far into the step each starts.
  template <typename Move>
  __device__ __forceinline__ void each_vector(Move move) const {
#pragma unroll
    for (int offset = 0; offset < kBody * kVector; offset += kTeam * kVector) {
      const bool wanted =
          offset + kTeam * kVector <= kBody * kVector || offset + own_offset() < kBody * kVector;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int start = offset - skew(sources_[pass]);
        move(wanted, target_ + stage_offset_ + pass * kTeams * kPitch + offset, sources_[pass] + start,
             start + own_offset());
      }
    }
    if constexpr (kTail > 0) {
      const int start = -skew(sources_[kPasses]);
      const uint32_t target = __cvta_generic_to_shared(ring_) + lane() / 2 * kPitch + tail_offset();
      move(lane() % 2 < kTail, target + stage_offset_, sources_[kPasses] + start, start + tail_offset());
    }
  }

  __device__ __forceinline__ void copy() {
    if (copies_left_ > 0 && bytes_left_ >= kVectors * kVector) {
      each_vector([](bool wanted, uint32_t to, const uint8_t* from, int) {
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
            "l"(from), "r"(int{wanted})
            : "memory");
      });
    } else if (copies_left_ > 0) {
      each_vector([&](bool wanted, uint32_t to, const uint8_t* from, int start) {
        const int bytes = min(max(bytes_left_ - start, 0), kVector);
        if (wanted)
          asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                       : "memory");
      });
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
#pragma unroll
    for (const uint8_t*& source : sources_) {
      source += kStepBytes;
      asm volatile("" : "+l"(source));
    }
    --copies_left_;
    bytes_left_ -= kStepBytes;
    stage_offset_ = kStageBytes - stage_offset_;
  }

  const Weights& weights_;
  uint8_t* ring_;
  // These describe the next copy.
  int copies_left_, bytes_left_, stage_offset_ = 0;
  StepOpener<Decoder> opener_;
  const uint8_t* sources_[kPasses + (kTail > 0)];
  uint32_t target_;
  // How far into its first vector the next step of each of this lane's rows starts.
  int skews_[2];
};

}  // namespace truewarp::weight_only
