// How a weight-only product is cut up. Only `Segments` has a bearing on its bits.
#pragma once

#include "truewarp/tensors.h"

namespace truewarp::weight_only {

constexpr int kStep = 256, kMaxSegments = 4;
// The rows of weights that a warp multiplies.
constexpr int kWarpRows = 16;

// Of a warp's own copies of weights. A third stage holds up the first more than it hides of the later ones.
constexpr int kStreamStages = 2;

struct Segments {
  int total_steps, steps, count;

  explicit Segments(int64_t depth)
      : total_steps(ceil_div(depth, kStep)),
        steps(ceil_div(total_steps, kMaxSegments)),
        count(ceil_div(total_steps, steps)) {}
};

// A tile is up to `tile_rows` rows of x by 16 rows of weights for each of a crew's `members` warps. Either
// one crew takes all of K, or there is a crew for each segment, `crews` in each block of a `cluster`.
struct Plan {
  int tile_rows, members, crews, cluster;
  // How many crews have sums, and how many steps each takes.
  int parts, crew_steps;

  Plan(const Segments& segments, int tile_rows, int members, int crews, int cluster)
      : tile_rows(tile_rows),
        members(members),
        crews(crews),
        cluster(cluster),
        parts(crews * cluster > 1 ? segments.count : 1),
        crew_steps(parts > 1 ? segments.steps : segments.total_steps) {}

  TW_INLINE int warps() const { return members * crews; }
  // In floats. The padding keeps a warp's stores in different banks.
  TW_INLINE int sums_pitch() const { return members * kWarpRows + 4; }
  int sums_bytes(int width) const { return crews * width * sums_pitch() * sizeof(float); }
};

}  // namespace truewarp::weight_only
