// A warp reads its span of a row once, and notes in order the scores that reach a floor. Later passes read
// only the notes. A warp that runs out of room reads its span again instead, which holds up no other row.
#pragma once

#include "scan.cuh"
#include "truewarp/cuda/packs.cuh"

namespace truewarp::selection {

struct alignas(8) Note {
  float score;
  uint32_t column;
};

// What a lane sees in one step: `kCount` neighbouring scores, from `column` on.
template <int kCount>
struct Run {
  float scores[kCount];
  uint32_t column;
};

// All lanes of a warp call its methods together.
template <typename T>
class Shortlist {
 public:
  static constexpr int kStep = kWarpSize * kPackSize;

  // The warp is number `warp` of the `warps` that share `row`, a power of two.
  __device__ Shortlist(const Row<T>& row, int warp, int warps, Note* notes, int capacity)
      : span_(row), notes_(notes), capacity_(capacity) {
    const uint32_t width = row.width,
                   each = ((width + kStep * warps - 1) >> (31 - __clz(warps))) / kStep * kStep;
    first_ = min(warp * each, width);
    span_ = row.slice(first_, min(each, width - first_));
  }

  __device__ void collect(float floor) {
    count_ = 0;
    read_span([&](const Run<kPackSize>& run) {
      int own = 0;
#pragma unroll
      for (float score : run.scores) own += score >= floor;
      const Prefix<int> prefix = warp_prefix(own);
      Note* note = notes_ + count_ + prefix.before;
      count_ += prefix.total;
      if (count_ > capacity_) return;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        if (run.scores[i] >= floor) *note++ = {run.scores[i], run.column + i};
      }
    });
  }

  // Calls `visit(run)` in the order of the columns. The runs hold all scores that reach the floor, and maybe
  // others. A barrier must come between `collect` and this.
  template <typename Visit>
  __device__ __forceinline__ void for_each_run(Visit visit) const {
    if (count_ > capacity_) return read_span(visit);
#pragma unroll 1
    for (int first = 0; first < count_; first += kWarpSize) {
      const Note note = first + lane() < count_ ? notes_[first + lane()] : Note{-INFINITY, 0};
      visit(Run<1>{{note.score}, note.column});
    }
  }

 private:
  static __device__ int lane() { return threadIdx.x % kWarpSize; }

  template <typename Visit>
  __device__ __forceinline__ void read_span(Visit visit) const {
    constexpr int kPacks = 2;
#pragma unroll 1
    for (int first = 0; first < span_.width; first += kPacks * kStep) {
      const int column = first + lane() * kPackSize;
      Pack<T> packs[kPacks];
      load_packs(packs, span_, column, kStep, -INFINITY);
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const Floats scores = widen(packs[pack]);
        Run<kPackSize> run{{}, first_ + column + pack * kStep};
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) run.scores[i] = scores[i];
        visit(run);
      }
    }
  }

  Row<T> span_;
  uint32_t first_;
  Note* notes_;
  int capacity_, count_ = 0;
};

}  // namespace truewarp::selection
