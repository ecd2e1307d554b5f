// A thread quantises runs of 16 neighbouring elements. That is the narrowest group and, in eight bits, one
// store. With a pack at a time, the work on scales would leave the four-bit formats short of instructions.
#pragma once

#include "truewarp/cuda/reduce.cuh"
#include "truewarp/cuda/shares.cuh"

namespace truewarp::quantization {

constexpr int kRunPacks = 2, kRunSize = kRunPacks * kPackSize;
// The lanes that hold the widest group.
constexpr int kGroupLanes = 128 / kRunSize;

template <typename T>
using Run = Packs<T, kRunPacks>;

// Whether these tensors' rows are aligned, and one or more runs long with nothing over.
template <typename... Tensors>
bool in_whole_runs(const Tensors&... tensors) {
  return in_whole_packs(tensors...) && ((tensors.width() % kRunSize == 0) && ...);
}

// A `kWhole` run is aligned and inside the row. Any other has zeros past the row's end.
template <bool kWhole, typename T, typename Column>
__device__ __forceinline__ Run<T> load_run(const Row<T>& row, Column column) {
  Run<T> run;
#pragma unroll
  for (int i = 0; i < kRunPacks; ++i)
    run[i] = kWhole ? load_whole(row.data + column + i * kPackSize) : load(row, column + i * kPackSize);
  return run;
}

// Keeps the compiler from widening a pack ahead of a branch whose sides all do so, at twice the registers.
template <typename T>
__device__ __forceinline__ Floats widen_here(Pack<T> pack) {
#ifndef __HIPCC__
#pragma unroll
  for (uint4& words : pack.vectors)
    asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
#endif
  return widen(pack);
}

// The orthonormal Hadamard transform of the 32 columns that two neighbouring lanes hold, by turns of `kTurn`
// columns each. The whole warp must take part.
template <int kTurn>
__device__ __forceinline__ void rotate(Floats (&held)[kRunPacks]) {
  const auto at = [&](int index) -> float& { return held[index / kPackSize][index % kPackSize]; };
  const float sign = threadIdx.x % 2 ? -1.0f : 1.0f;
#pragma unroll
  for (int columns = 1; columns <= kRunSize; columns *= 2) {
    const int distance = columns > kTurn ? columns / 2 : columns;
#pragma unroll
    for (int i = 0; i < kRunSize; ++i) {
      if (columns == kTurn) {
        at(i) = fmaf(at(i), sign, __shfl_xor_sync(kWholeWarp, at(i), 1));
      } else if (!(i & distance)) {
        const float left = at(i), right = at(i + distance);
        at(i) = left + right;
        at(i + distance) = left - right;
      }
    }
  }
  constexpr float kInverseRootOf32 = 0.17677669529663687f;
#pragma unroll
  for (int i = 0; i < kRunSize; ++i) at(i) *= kInverseRootOf32;
}

template <typename T, int kRuns>
__device__ __forceinline__ void rotate(Run<T> (&runs)[kRuns]) {
#pragma unroll
  for (Run<T>& run : runs) {
    Floats wide[] = {widen_here(run[0]), widen_here(run[1])};
    rotate<kRunSize>(wide);
    run = {round_to<T>(wide[0]), round_to<T>(wide[1])};
  }
}

}  // namespace truewarp::quantization
