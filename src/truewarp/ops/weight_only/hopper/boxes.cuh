// With few rows of x, aligned weights come through the copy engine too, in the same stages. That takes their
// copies off the warps that decode, whose instructions are the limit.
#pragma once

#include "../step.cuh"
#include "inputs.cuh"

namespace truewarp::weight_only {

// Formats of 4 bits whose scales lie apart are faster with each warp's own copies.
template <typename Decoder, int kWidth>
constexpr bool kBoxed =
    !Width(kWidth).uses_wgmma && Decoder::kAlignment == kVectorBytes &&
    (std::is_same_v<typename ScalesOf<Decoder>::Type, NoScales> || Decoder::kStepBytes >= kStep);

template <typename Decoder>
class BoxedWeights {
  static constexpr int kPitch = kRowPitch<Decoder>, kWord = sizeof(uint32_t);

 public:
  static bool can_map(const Call& call) {
    return in_words(call, 1,
                    [](Tensor words, const auto& extents) { return hopper::can_map(words, extents); });
  }

  static CUtensorMap map(const Call& call, const Plan& plan) {
    return in_words(call, plan.members, [](Tensor words, const auto& extents) {
      return hopper::tensor_map(words, extents, CU_TENSOR_MAP_SWIZZLE_NONE);
    });
  }

  // Starts the copies of one crew's step, a box for each run of rows.
  template <typename T>
  static __device__ __forceinline__ void load(const Problem<T>& problem, const CUtensorMap& map,
                                              const Tile& tile, uint8_t* rings, int slot, int step,
                                              hopper::Barrier& full) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int4 at{step * (Decoder::kStepBytes / kWord), tile.first_column + run * problem.run_distance(), 0,
                    tile.expert};
      hopper::load_box(hopper::shared_address(rings) + (2 * slot + run) * run_bytes(problem.plan), map, at,
                       full);
    }
  }

  // Reads no memory.
  template <typename T>
  __device__ __forceinline__ BoxedWeights(const Problem<T>& problem, const Tile& tile, const Share& share,
                                          const uint8_t* rings)
      : own_(rings + (8 * share.member + lane() / 4) * kPitch),
        run_bytes_(run_bytes(problem.plan)),
        opener_(problem, tile, share) {
    const int offset = share.first_step * Decoder::kStepBytes + lane() / 16 * (Decoder::kStepBytes / 2);
    const int row = problem.weight_row(tile, share, lane() / 8 % 2, lane() % 8);
    first_ = problem.weights.values.row(tile.expert, row) + min(offset, problem.weights.row_bytes - 1);
  }

  // Starts to bring the first step into the L2 cache.
  __device__ __forceinline__ void prefetch(const Share& share) const {
    prefetch_sector(first_);
    opener_.prefetch(share);
  }

  __device__ __forceinline__ void start() { opener_.start(); }

  __device__ __forceinline__ Step<Decoder> next(int slot) {
    const uint8_t* upper = own_ + 2 * slot * run_bytes_;
    return opener_.open(upper, upper + run_bytes_);
  }

 private:
  static __device__ int run_bytes(const Plan& plan) { return 8 * plan.members * kPitch; }

  // A box is a whole pitch wide, which may be more elements than it could have in bytes.
  template <typename Use>
  static auto in_words(const Call& call, uint32_t members, Use use) {
    const Matrices values(call.values);
    const DLTensor words{call.values.data_ptr(), call.values.device(), 0, {kDLUInt, 32, 1}};
    return use(&words,
               std::array<hopper::Extent, 4>{{
                   {call.values.size(-1) / kWord, 1, kPitch / kWord},
                   {call.values.size(-2), values.row_stride / kWord, 8 * members},
                   {1, 0, 1},
                   {call.values.ndim() > 2 ? call.values.size(0) : 1, values.expert_stride / kWord, 1},
               }});
  }

  const uint8_t *own_, *first_;
  int run_bytes_;
  StepOpener<Decoder> opener_;
};

}  // namespace truewarp::weight_only
