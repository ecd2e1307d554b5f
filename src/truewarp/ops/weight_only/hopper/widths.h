// What follows from the rows of x in a tile of Hopper's weight-only kernel.
#pragma once

#include <algorithm>

#include "../plan.h"

namespace truewarp::weight_only {

// The columns of one swizzled tile of x.
constexpr int kChunk = 64, kChunkBytes = 128, kStepChunks = kStep / kChunk;
// The most stages of x in a block.
constexpr int kMaxSlots = 24;

struct Width {
  int rows;
  // A few rows take mma.sync, with which no warp waits for another and a crew may have any size.
  bool uses_wgmma;
  int stage_chunks, stage_bytes;
  // The most warps that multiply, and those that load. Two sets of the widest accumulators need the registers
  // of an idle warpgroup, and only a whole one can give them up.
  int most_warps, loading_warps;

  constexpr explicit Width(int rows)
      : rows(rows),
        uses_wgmma(rows > 16),
        stage_chunks(uses_wgmma ? std::max(64 / rows, 1) : kStepChunks),
        stage_bytes(stage_chunks * rows * kChunkBytes),
        most_warps(rows <= 16   ? 16
                   : rows <= 64 ? 12
                                : 8),
        loading_warps(rows == 128 ? 4 : 1) {}
};

}  // namespace truewarp::weight_only
