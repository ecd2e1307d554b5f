// Each crew's ring of x in shared memory, which one more warp keeps filled through the copy engine.
#pragma once

#include "../problem.cuh"
#include "truewarp/hopper/copies.cuh"
#include "widths.h"

namespace truewarp::weight_only {

struct Inputs {
  // As [chunk, 1, row, 64 elements], so that one copy fills a stage.
  CUtensorMap map;
  // Only for `BoxedWeights`, as [expert, 1, row, word].
  CUtensorMap weights;
  int stages;
};

struct InputBarriers {
  hopper::Barrier full[kMaxSlots], empty[kMaxSlots];

  __device__ void initialize(int slots, int readers) {
#pragma unroll 2
    for (int slot = 0; slot < slots; ++slot) full[slot].initialize(1), empty[slot].initialize(readers);
    hopper::publish_barriers();
  }
};

// A place in a crew's ring. Its slot is its number among the stages of all the block's crews.
class InputCursor {
 public:
  __device__ InputCursor(int crew, int stages)
      : slot_(crew * stages), stages_(stages), end_(slot_ + stages) {}

  __device__ int slot() const { return slot_; }
  __device__ uint32_t parity() const { return parity_; }

  __device__ void advance() {
    if (++slot_ == end_) slot_ -= stages_, parity_ ^= 1;
  }

 private:
  int slot_, stages_, end_;
  uint32_t parity_ = 0;
};

// The loading warp's whole work, for one of its lanes. The crews go at one pace, so it serves them in turn.
// `load_more(slot, step)` may add `more_bytes` to each stage.
template <int kWidth, typename T, typename LoadMore>
__device__ __forceinline__ void load_inputs(const Problem<T>& problem, const Inputs& inputs, int first_row,
                                            InputBarriers& barriers, uint32_t rings, int more_bytes,
                                            LoadMore load_more) {
  constexpr Width kShape(kWidth);
  const Plan& plan = problem.plan;
  const int crew_chunks = plan.crew_steps * kStepChunks, end = problem.segments.total_steps * kStepChunks;
  InputCursor cursor(0, inputs.stages);
#pragma unroll 1
  for (int offset = 0; offset < crew_chunks; offset += kShape.stage_chunks, cursor.advance()) {
    int chunk = Cluster::rank() * plan.crews * crew_chunks + offset;
#pragma unroll 1
    for (int crew = 0; crew < plan.crews && chunk < end; ++crew, chunk += crew_chunks) {
      const int slot = crew * inputs.stages + cursor.slot();
      barriers.empty[slot].wait(cursor.parity() ^ 1);
      barriers.full[slot].arrive_expecting(kShape.stage_bytes + more_bytes);
      load_more(slot, chunk / kStepChunks);
      hopper::load_box(rings + slot * kShape.stage_bytes, inputs.map, {0, first_row, 0, chunk},
                       barriers.full[slot]);
    }
  }
}

}  // namespace truewarp::weight_only
