// A warp's products of its weights with its crew's ring of x.
#pragma once

#include "../mma.cuh"
#include "inputs.cuh"
#include "truewarp/hopper/wgmma.cuh"

namespace truewarp::hopper {
TW_MULTIPLY_REGISTERS(32, 16, 17, 18, 19, 20, 21, 22)
}  // namespace truewarp::hopper

namespace truewarp::weight_only {

template <typename T, int kWidth>
class Multiplier {
  static constexpr int kStageChunks = Width(kWidth).stage_chunks, kTileBytes = kWidth * kChunkBytes;

 public:
  // Through the shuffles the addresses stay in registers. They would otherwise be worked out in every step.
  __device__ Multiplier(InputBarriers& barriers, uint32_t rings, InputCursor cursor)
      : barriers_(*static_cast<InputBarriers*>(
            __cvta_shared_to_generic(hopper::uniform(hopper::shared_address(&barriers))))),
        rings_(hopper::uniform(rings)),
        cursor_(cursor) {}

  // Sets `sums` to the products of the next `steps` steps.
  template <typename Source>
  __device__ __forceinline__ void segment(Source& weights, int steps, float (&sums)[kWidth / 2]) {
    if constexpr (Width(kWidth).uses_wgmma) {
      by_warpgroup(weights, steps, sums);
    } else {
      by_warp(weights, steps, sums);
    }
  }

 private:
  __device__ __forceinline__ uint32_t open_stage() {
    barriers_.full[cursor_.slot()].wait(cursor_.parity());
    return rings_ + cursor_.slot() * kStageChunks * kTileBytes;
  }

  __device__ __forceinline__ void leave_stage() {
    left_ = cursor_.slot();
    cursor_.advance();
  }

  // Only once that stage's products have their operands. An arrival can overtake a load from shared memory
  // that is still queued, and the stage would be refilled under it.
  __device__ __forceinline__ void release_last_stage() {
    if (left_ >= 0 && hopper::elected()) barriers_.empty[left_].arrive();
  }

  template <typename Source>
  __device__ __forceinline__ void by_warp(Source& weights, int steps, float (&sums)[kWidth / 2]) {
    const uint32_t own = hopper::swizzled(lane() % 8, lane() / 8);
#pragma unroll
    for (float& sum : sums) sum = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, leave_stage()) {
      release_last_stage();
      const uint32_t stage = open_stage();
      auto rows = weights.next(cursor_.slot());
#pragma unroll
      for (int group = 0; group < kStep / kGroup; ++group) {
        const uint32_t vectors = (own ^ group % 2 * kGroup * sizeof(T)) + group / 2 * kTileBytes;
        multiply_group<T>(rows, group, stage + vectors, 8 * kChunkBytes, sums);
      }
    }
  }

  // A batch of groups is decoded while the one before is multiplied.
  template <typename Source>
  __device__ __forceinline__ void by_warpgroup(Source& weights, int steps, float (&sums)[kWidth / 2]) {
    // Three warpgroups of width 64 lack the registers for more.
    constexpr int kBatch = kWidth == 64 ? 1 : 2, kStageGroups = kStageChunks * kChunk / kGroup;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      auto rows = weights.next();
      uint64_t stage;
#pragma unroll
      for (int group = 0; group < kStep / kGroup; group += kBatch) {
        uint32_t operands[2 * kBatch][4];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) rows.decode(group + i, operands[2 * i], operands[2 * i + 1]);
        if (group % kStageGroups == 0) stage = hopper::describe_tile(open_stage());
        hopper::begin_products();
#pragma unroll
        for (int i = 0; i < 2 * kBatch; ++i) {
          const int column = group % kStageGroups * kGroup + i * hopper::kMmaDepth;
          const uint32_t offset = column / kChunk * kTileBytes + column % kChunk * sizeof(T);
          hopper::multiply<T>(sums, operands[i], hopper::advance_tile(stage, offset),
                              step > 0 || group > 0 || i > 0);
        }
        hopper::commit_products();
        hopper::await_products<1>();
        if (group % kStageGroups == 0) release_last_stage();
        if ((group + kBatch) % kStageGroups == 0) leave_stage();
      }
    }
    hopper::await_products<0>();
    hopper::pin(sums);
  }

  InputBarriers& barriers_;
  uint32_t rings_;
  InputCursor cursor_;
  int left_ = -1;
};

}  // namespace truewarp::weight_only
