// A ring of x in shared memory, which the copy engine fills and all of a block's warps read.
//
// The first warp refills it between its products. A warp of its own would cost every other a third of its
// registers, and a wide tile needs them for two sets of accumulators.
#pragma once

#include "../problem.cuh"
#include "truewarp/hopper/copies.cuh"
#include "truewarp/hopper/wgmma.cuh"

namespace truewarp::weight_only {

// The columns of one swizzled tile.
constexpr int kChunk = 64, kStepChunks = kStep / kChunk;
constexpr int kMaxStages = 8;

// A narrow tile's chunk is too little work for a barrier.
constexpr int stage_chunks(int width) { return width <= 32 ? kStepChunks : 1; }

struct Inputs {
  CUtensorMap map;
  // wgmma reads its whole width. Past `chunk_bytes` that is whatever follows, for sums that are not stored.
  int chunk_bytes, stages;
};

struct InputBarriers {
  hopper::Barrier full[kMaxStages], empty[kMaxStages];

  // By one warp, before the block synchronises.
  __device__ void initialize() {
    if (threadIdx.x < kMaxStages)
      full[threadIdx.x].initialize(1), empty[threadIdx.x].initialize(blockDim.x / kWarpSize);
    hopper::publish_barriers();
  }
};

template <int kChunks>
class InputRing {
  // A stage is refilled once this many more have been started, by when the other warps have left it too.
  static constexpr int kLag = kChunks == 1 ? 2 : 1;

  struct Place {
    uint32_t stage = 0, parity = 0;

    __device__ void advance(int stages) {
      if (++stage == stages) stage = 0, parity ^= 1;
    }
  };

 public:
  __device__ InputRing(const Inputs& inputs, InputBarriers& barriers, uint8_t* shared, int row,
                       int first_step, int steps)
      : inputs_(inputs),
        barriers_(barriers),
        start_(hopper::shared_address(shared)),
        tile_(hopper::describe_tile(start_)),
        row_(row),
        column_(first_step * kStep),
        end_(hopper::uniform(threadIdx.x / kWarpSize) == 0 ? column_ + steps * kStep : 0) {}

  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int stage = 0; stage < inputs_.stages - kLag; ++stage) refill();
  }

  // Waits for this chunk of the step, and describes it.
  __device__ __forceinline__ uint64_t open(int chunk) {
    if (chunk % kChunks == 0) barriers_.full[read_.stage].wait(read_.parity);
    return hopper::advance_tile(tile_,
                                (read_.stage * kChunks + chunk % kChunks) * (inputs_.chunk_bytes & -16));
  }

  // Follows the start of this chunk's products and the end of all earlier ones.
  __device__ __forceinline__ void close(int chunk) {
    if (chunk % kChunks == 0 && previous_ >= 0 && hopper::elected()) barriers_.empty[previous_].arrive();
    if (chunk % kChunks == kChunks / 2) refill();
    if (chunk % kChunks == kChunks - 1) {
      previous_ = read_.stage;
      read_.advance(inputs_.stages);
    }
  }

 private:
  __device__ __forceinline__ void refill() {
    if (column_ >= end_) return;
    hopper::Barrier& full = barriers_.full[write_.stage];
    barriers_.empty[write_.stage].wait(write_.parity ^ 1);
    if (hopper::elected()) {
      full.arrive_expecting(kChunks * inputs_.chunk_bytes);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        hopper::load_box(start_ + (write_.stage * kChunks + chunk) * inputs_.chunk_bytes, inputs_.map,
                         {column_ + chunk * kChunk, row_, 0, 0}, full);
      }
    }
    column_ += kChunks * kChunk;
    write_.advance(inputs_.stages);
  }

  const Inputs& inputs_;
  InputBarriers& barriers_;
  uint32_t start_;
  uint64_t tile_;
  int row_, column_, end_, previous_ = -1;
  Place read_, write_;
};

}  // namespace truewarp::weight_only
