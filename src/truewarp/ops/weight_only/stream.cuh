// Brings a warp's 16 rows of weights to its registers, in any format. Each warp has a ring of its own in
// shared memory, so that none waits for another.
//
// A format is a decoder for one step of one row, which four neighbouring lanes share:
//
//   kStepBytes                the bytes of 256 columns. Those past the row's end are zeros, and must decode
//                             to finite numbers.
//   kAlignment                a power of two that divides both those and the start of every row.
//   Decoder(bytes, quarter)   `quarter` is the lane's number among the four. A third argument may be the
//                             call's `table`. A format with `Decoder::Scales` gets those, and which row it
//                             has.
//   decode(group, pairs)      called for groups 0 to 7 in order, by the whole warp. pairs[i] gets the weights
//                             of columns 32 * group + 8 * i + 2 * quarter and the next.
#pragma once

#include "problem.cuh"

namespace truewarp::weight_only {

// The `Scales` of a format whose own bytes hold them.
struct NoScales {
  __device__ NoScales(const Weights&, int, int, int) {}
  __device__ void prefetch() const {}
  __device__ void fetch() {}
};

template <typename Decoder, typename = void>
struct ScalesOf {
  using Type = NoScales;
};
template <typename Decoder>
struct ScalesOf<Decoder, std::void_t<typename Decoder::Scales>> {
  using Type = typename Decoder::Scales;
};

// A lane's two rows in one step.
template <typename Decoder>
struct Step {
  Decoder upper, lower;

  // Fills the weights' operands of two matrix instructions.
  __device__ __forceinline__ void decode(int group, uint32_t (&first)[4], uint32_t (&second)[4]) {
    uint32_t above[4], below[4];
    upper.decode(group, above);
    lower.decode(group, below);
    first[0] = above[0], first[1] = below[0], first[2] = above[1], first[3] = below[1];
    second[0] = above[2], second[1] = below[2], second[2] = above[3], second[3] = below[3];
  }
};

#ifndef WO_STAGES
#define WO_STAGES 3
#endif
#ifndef WO_HINT
#define WO_HINT ".L2::256B"
#endif

template <typename Decoder>
class WeightStream {
  using Scales = typename ScalesOf<Decoder>::Type;
  static constexpr int kVector = kVectorBytes, kStages = WO_STAGES;
  static constexpr bool kAligned = Decoder::kAlignment == kVector;
  // Copies move the aligned vectors that cover a step. An odd count of them keeps rows in different banks.
  static constexpr int kVectors = ceil_div(Decoder::kStepBytes + kVector - Decoder::kAlignment, kVector);
  static constexpr int kPitch = (kVectors | 1) * kVector, kStageBytes = kWarpRows * kPitch;
  // Eight lanes copy a row, so that they ask for whole cache lines.
  static constexpr int kTeam = 8, kTeams = kWarpSize / kTeam, kPasses = kWarpRows / kTeams;

 public:
  static constexpr int kWarpBytes = kStages * kStageBytes;

  // Reads no memory. `rings` has room for every warp's.
  template <typename T>
  __device__ __forceinline__ WeightStream(const Problem<T>& problem, const Tile& tile, uint8_t* rings)
      : weights_(problem.weights),
        ring_(rings + threadIdx.x / kWarpSize * kWarpBytes),
        step_(Cluster::rank() * problem.segments.steps),
        end_(min(problem.segments.total_steps, problem.split > 1 ? step_ + problem.segments.steps : INT_MAX)),
        scales_(weights_, tile.expert, row_of(problem, tile, lane() / 4 + lane() / 2 % 2 * 8), step_) {
    const auto start = [&](int row) { return weights_.values.row(tile.expert, row_of(problem, tile, row)); };
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = start(pass * kTeams + lane() / kTeam);
      // The compiler would rather work these out again in every step.
      asm volatile("" : "+l"(sources_[pass]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) skews_[half] = skew(start(8 * half + lane() / 4));
  }

  __device__ int step() const { return step_; }
  __device__ int steps_left() const { return end_ - step_; }

  // Brings the start of each row's share into the L2 cache. Only Hopper can.
  __device__ __forceinline__ void prefetch(int most_bytes) const {
    const int first = step_ * Decoder::kStepBytes;
    const int bytes = min(most_bytes, min(end_ * Decoder::kStepBytes, weights_.row_bytes) - first) & -kVector;
#pragma unroll
    for (const uint8_t* source : sources_) {
      if (lane() % kTeam > 0 || bytes <= 0) continue;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source + first - skew(source + first)),
                   "r"(bytes));
    }
    scales_.prefetch();
  }

  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) copy(step_ + stage, stage);
    scales_.fetch();
  }

  // The result lasts until the next call.
  __device__ __forceinline__ Step<Decoder> next() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    __syncwarp();
    const Step<Decoder> rows{open(0), open(1)};
    copy(step_ + kStages - 1, stage_ == 0 ? kStages - 1 : stage_ - 1);
    stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1;
    ++step_;
    scales_.fetch();
    return rows;
  }

 private:
  static __device__ int lane() { return threadIdx.x % kWarpSize; }

  static __device__ int skew(const uint8_t* address) {
    return kAligned ? 0 : reinterpret_cast<uintptr_t>(address) % kVector;
  }

  template <typename T>
  static __device__ int row_of(const Problem<T>& problem, const Tile& tile, int row) {
    return problem.weight_row(tile, threadIdx.x / kWarpSize * kWarpRows + row);
  }

  __device__ __forceinline__ Decoder open(int half) const {
    const int offset = kAligned ? 0 : (skews_[half] + step_ * Decoder::kStepBytes) & (kVector - 1);
    const uint8_t* bytes = ring_ + stage_ * kStageBytes + (8 * half + lane() / 4) * kPitch + offset;
    if constexpr (!std::is_same_v<Scales, NoScales>) {
      return Decoder(bytes, lane() % 4, scales_, half);
    } else if constexpr (std::is_constructible_v<Decoder, const uint8_t*, int, const void*>) {
      return Decoder(bytes, lane() % 4, weights_.table);
    } else {
      return Decoder(bytes, lane() % 4);
    }
  }

  __device__ __forceinline__ void copy(int step, int stage) {
    const int first = step * Decoder::kStepBytes, own = lane() % kTeam * kVector;
    const uint32_t target =
        __cvta_generic_to_shared(ring_) + stage * kStageBytes + lane() / kTeam * kPitch + own;
    // Calls `move` for this lane's vectors, with the bytes from each to the end of its row.
    const auto each_vector = [&](auto move) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int start = first - skew(sources_[pass] + first) + own;
#pragma unroll
        for (int offset = 0; offset < kVectors * kVector; offset += kTeam * kVector) {
          if (offset + kTeam * kVector > kVectors * kVector && offset + own >= kVectors * kVector) continue;
          move(target + pass * kTeams * kPitch + offset, sources_[pass] + start + offset,
               weights_.row_bytes - start - offset);
        }
      }
    };
    if (step < end_ && first + kVectors * kVector <= weights_.row_bytes) {
      each_vector([](uint32_t to, const uint8_t* from, int) {
        asm volatile("cp.async.cg.shared.global" WO_HINT " [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
      });
    } else if (step < end_) {
      each_vector([](uint32_t to, const uint8_t* from, int left) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(min(max(left, 0), kVector))
                     : "memory");
      });
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  const Weights& weights_;
  uint8_t* ring_;
  int step_, end_, stage_ = 0;
  Scales scales_;
  const uint8_t* sources_[kPasses];
  int skews_[2];
};

}  // namespace truewarp::weight_only
