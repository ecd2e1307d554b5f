// How a product is cut into tiles and pipelined. A plan follows the batch, and changes only the time.
#pragma once

#include <algorithm>
#include <cstdint>

#include "truewarp/tensors.h"

namespace truewarp::gemm {

// K moves in chunks of 64 elements, which are the rows of a swizzled tile.
constexpr int kChunk = 64, kChunkBytes = 128;
constexpr int kWarpRows = 16, kWarpgroupRows = 64;
constexpr int kMaxStages = 16, kBarrierBytes = 2 * kMaxStages * sizeof(uint64_t);
constexpr int kMaxSharedBytes = 227 << 10;
// Up to about this many rows, reading the weights from memory takes longer than multiplying them.
constexpr int kFewRows = 256;

// What a kernel is compiled for: a tile's rows of weights, and the chunks in each stage of its ring.
struct StageShape {
  int width, chunks;
};

constexpr StageShape kStageShapes[] = {{16, 4}, {32, 4},  {48, 2},  {64, 1},  {64, 2},
                                       {96, 1}, {128, 1}, {160, 1}, {192, 1}, {256, 1}};

// A warp hands its results to the copy engine in slices of this many columns, or of none if it cannot.
TW_INLINE constexpr int slice_columns(int width) {
  return width % 64 == 0 ? 64 : width % 32 == 0 ? 32 : width % 16 == 0 ? 16 : 0;
}

struct Problem {
  // The output's size, and K.
  int64_t rows, columns, depth;
  // 2 if the weights are those of a gate and then those of an up projection, or else 1.
  int halves;
  // Whether the copy engine can store the output.
  bool sliceable;
  int multiprocessors;

  int64_t weight_rows() const { return columns * halves; }
};

// Shared memory that a kernel wants for its own use: some for each stage, and some once.
struct Reserve {
  int stage_bytes = 0, bytes = 0;
};

// Shared memory holds all stages of x, all stages of weights, each warp's room for results, the barriers, and
// the reserve.
struct Plan {
  // `most_rows` limits a tile's height. A cluster's blocks lie `down` by `across`, at most two in all.
  Plan(const Problem& problem, StageShape shape, int most_rows, int down, int across, Reserve reserve = {})
      : shape(shape), cluster_down(down), cluster_across(across), halves(problem.halves) {
    cluster = down * across;
    out_width = shape.width / halves;
    areas_down = ceil_div(problem.rows, most_rows * down);
    areas_across = ceil_div(problem.columns, out_width * across);
    // The rows are dealt out evenly, in whole warps. A lone tile need only have whole swizzle patterns.
    const int tiles_down = areas_down * down, unit = tiles_down == 1 ? 8 : kWarpRows;
    height = ceil_div(problem.rows, tiles_down * unit) * unit;
    last_row = tiles_down == 1 ? 0 : problem.rows - height;
    last_column = std::max<int64_t>(problem.columns - out_width, 0);
    warps = ceil_div(height, kWarpgroupRows) * (kWarpgroupRows / kWarpRows);
    steps = ceil_div(problem.depth, shape.chunks * kChunk);
    const int resident = problem.multiprocessors / cluster;
    clusters = std::min<int64_t>(areas(), resident);
    waves = ceil_div(areas(), resident);
    lay_out(problem.sliceable ? slice_columns(out_width) : 0, reserve);
  }

  TW_INLINE int64_t areas() const { return int64_t{areas_down} * areas_across; }

  StageShape shape;
  // A tile's rows of x, and its columns of the output.
  int height, out_width;
  // The copy engine is slow to fill in rows beyond an operand's edge. So no tile starts further on than
  // this: the last ones overlap their neighbours instead, and store the same bits again.
  int last_row, last_column;
  // Blocks above one another share weights, and those side by side share x.
  int cluster_down, cluster_across, cluster;
  int halves;
  // The output's size in the areas that a cluster computes at a time, and how the clusters cover them.
  int areas_down, areas_across, clusters, waves;
  // The warps that multiply.
  int warps;
  // Each step along K fills one of the ring's stages.
  int steps, stages;
  // Each warp's room for results. If it has none, they go to memory straight from the registers.
  int room_bytes;
  bool rooms_are_in_ring;
  int x_stage_bytes, weights_offset, rooms_offset, barriers_offset, shared_bytes;

 private:
  void lay_out(int slice, Reserve reserve) {
    // A block with one tile has no use for its ring at the end. Otherwise the rooms compete with the
    // stages, and get what four stages of the largest tile leave.
    constexpr int kMaxRoomBytes = 4 << 10;
    room_bytes = slice ? kWarpRows * out_width * 2 : 0;
    rooms_are_in_ring = slice && waves == 1;
    if (!rooms_are_in_ring) room_bytes = std::min(room_bytes, kMaxRoomBytes);
    const auto apart_bytes = [&] { return rooms_are_in_ring ? 0 : warps * room_bytes; };

    x_stage_bytes = shape.chunks * height * kChunkBytes;
    const int stage_bytes = x_stage_bytes + shape.chunks * shape.width * kChunkBytes;
    const auto stages_that_fit = [&] {
      const int left = kMaxSharedBytes - kBarrierBytes - reserve.bytes - apart_bytes();
      return std::min(left / (stage_bytes + reserve.stage_bytes), kMaxStages);
    };
    if (apart_bytes() == warps * kMaxRoomBytes && stages_that_fit() < 4) room_bytes /= 2;
    stages = stages_that_fit();
    // Each stage costs time at the start. Two always hold the rooms.
    stages = std::min<int64_t>(stages, std::max<int64_t>(int64_t{steps} * waves, 2));
    weights_offset = stages * x_stage_bytes;
    rooms_offset = rooms_are_in_ring ? 0 : stages * stage_bytes;
    barriers_offset = stages * stage_bytes + apart_bytes();
    shared_bytes = barriers_offset + kBarrierBytes + stages * reserve.stage_bytes + reserve.bytes;
  }
};

}  // namespace truewarp::gemm
