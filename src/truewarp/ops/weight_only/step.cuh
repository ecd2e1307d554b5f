// Decodes a warp's 16 rows of weights from shared memory into the operands of matrix instructions.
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
  __device__ void prefetch(int) const {}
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

// Copies move the aligned vectors that cover a step. An odd count of them keeps rows in different banks.
template <typename Decoder>
constexpr int kStepVectors = ceil_div(Decoder::kStepBytes + kVectorBytes - Decoder::kAlignment, kVectorBytes);
template <typename Decoder>
constexpr int kRowPitch = (kStepVectors<Decoder> | 1) * kVectorBytes;

// Makes the decoders of a warp's steps in turn, with whatever they need besides their bytes.
template <typename Decoder>
class StepOpener {
  using Scales = typename ScalesOf<Decoder>::Type;

 public:
  // Reads no memory.
  template <typename T>
  __device__ __forceinline__ StepOpener(const Problem<T>& problem, const Tile& tile, const Share& share)
      : table_(problem.weights.table),
        scales_(problem.weights, tile.expert, problem.weight_row(tile, share, lane() / 2 % 2, lane() / 4),
                share.first_step) {}

  __device__ __forceinline__ void prefetch(const Share& share) const {
    scales_.prefetch(share.end_step - share.first_step);
  }

  __device__ __forceinline__ void start() { scales_.fetch(); }

  __device__ __forceinline__ Step<Decoder> open(const uint8_t* upper, const uint8_t* lower) {
    const Step<Decoder> rows{decoder(upper, 0), decoder(lower, 1)};
    scales_.fetch();
    return rows;
  }

 private:
  __device__ __forceinline__ Decoder decoder(const uint8_t* bytes, int half) const {
    if constexpr (!std::is_same_v<Scales, NoScales>) {
      return Decoder(bytes, lane() % 4, scales_, half);
    } else if constexpr (std::is_constructible_v<Decoder, const uint8_t*, int, const void*>) {
      return Decoder(bytes, lane() % 4, table_);
    } else {
      return Decoder(bytes, lane() % 4);
    }
  }

  const void* table_;
  Scales scales_;
};

}  // namespace truewarp::weight_only
