// The warp that brings each chunk's inputs, and takes its output away.
#pragma once

#include "problem.cuh"
#include "truewarp/cuda/approximate.cuh"

namespace truewarp::linear_attention {

template <int kDim, bool kDelta>
class Mover {
 public:
  __device__ Mover(const Problem& problem, const Work& work, Shared<kDim>& shared)
      : problem_(problem), work_(work), shared_(shared), rate_(kDelta ? 0.0f : decay_rate(problem, work)) {}

  __device__ void run() {
    const int chunks = work_.chunks();
    for (int chunk = 0; chunk < min(chunks, kStages); ++chunk) bring(chunk, chunk);
    Cursor<kStages> cursor;
    for (int chunk = 0; chunk < chunks; ++chunk, cursor.advance()) {
      shared_.done[cursor.stage].wait(cursor.parity);
      // The output waits in registers, so that the stage can be refilled first.
      const char* tile = reinterpret_cast<const char*>(&shared_.stages[cursor.stage].values);
      uint4 vectors[kSide / kRowsAtOnce];
#pragma unroll
      for (int i = 0; i < kSide / kRowsAtOnce; ++i)
        vectors[i] = *reinterpret_cast<const uint4*>(tile + swizzled(row(i), lane_ % kRowVectors));
      publish_shared_memory();
      if (chunk + kStages < chunks) bring(chunk + kStages, cursor.stage);
#pragma unroll
      for (int i = 0; i < kSide / kRowsAtOnce; ++i) store(chunk, i, vectors[i]);
    }
  }

  __device__ void store_zeros() const {
    for (int chunk = 0; chunk < work_.chunks(); ++chunk) {
      for (int i = 0; i < kSide / kRowsAtOnce; ++i) store(chunk, i, {});
    }
  }

 private:
  static constexpr int kRowsAtOnce = kWarpSize / kRowVectors;

  __device__ int row(int turn) const { return turn * kRowsAtOnce + lane_ / kRowVectors; }

  __device__ void store(int chunk, int turn, uint4 vector) const {
    uint16_t* first = problem_.out.row(work_.first_token(chunk) + row(turn), work_.head).data;
    store_whole(first + work_.first_row + lane_ % kRowVectors * kPackSize, Pack<uint16_t>{{vector}},
                row(turn) < work_.tokens_in(chunk));
  }

  __device__ void bring(int chunk, int place) {
    Stage<kDim>& stage = shared_.stages[place];
    Barrier& full = shared_.full[place];
    if constexpr (!kDelta) compute_factors(stage.factors, work_.tokens_in(chunk));
    __syncwarp();
    if (!elected()) return;
    constexpr int kInputBytes = sizeof(stage.queries) + sizeof(stage.keys) + sizeof(stage.values);
    full.arrive_expecting(kDelta ? sizeof(stage) : kInputBytes);
    const int token = work_.first_token(chunk), key_head = work_.head / problem_.heads_per_key;
    load_box(shared_address(stage.keys), problem_.k, {0, token, 0, key_head}, full);
    load_box(shared_address(stage.queries), problem_.q, {0, token, 0, key_head}, full);
    load_box(shared_address(&stage.values), problem_.v, {0, token, work_.first_row / kSide, work_.head},
             full);
    if constexpr (kDelta) {
      const int entry = (work_.start / kSide + work_.request + chunk) * problem_.head_count + work_.head;
      load_box(shared_address(&stage.solution), problem_.matrices, {0, 0, 0, entry}, full);
      load_box(shared_address(&stage.factors), problem_.factors, {0, 0, 0, entry}, full);
    }
  }

  // Lightning attention has no first pass.
  __device__ void compute_factors(Factors& factors, int tokens) const {
#pragma unroll
    for (int token = lane_; token < kSide; token += kWarpSize) {
      factors.read[token] = problem_.scale * fast_exp2(rate_ * (token + 1));
      factors.write[token] = fast_exp2(rate_ * max(tokens - 1 - token, 0));
    }
    if (lane_ == 0) factors.carry = fast_exp2(rate_ * tokens);
  }

  const Problem& problem_;
  const Work& work_;
  Shared<kDim>& shared_;
  const float rate_;
  const int lane_ = threadIdx.x % kWarpSize;
};

}  // namespace truewarp::linear_attention
