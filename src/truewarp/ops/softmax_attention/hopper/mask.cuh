// Which keys a row sees, in the kernels whose shape is `kMasked`. Every mask comes down to a range of
// positions for each row. Tiles stay at their absolute positions, and one that a row cannot see changes
// nothing for it, so a tile that no row of an item sees is skipped without a trace in the bits.
//
// A draft tree's node must find its ancestors where plain decode would have put them: right after the
// prefix, by depth. The tiles from the prefix's end on therefore differ from node to node, and an item
// visits each of them once for each of its nodes, with the other nodes' rows masked:
//
//     visit   0    1    2    3    4    5    6    7
//     tile    0    1    2    2    2    3    3    3       a prefix of 383 keys
//     node   all  all   a    b    c    a    b    c
//
// Work's `first_tile` and so on count these visits. Without a tree a visit is a tile.
#pragma once

#include "problem.cuh"

namespace truewarp::hopper {

__device__ __forceinline__ int tiles_for(int keys) { return (keys + kTileKeys - 1) / kTileKeys; }

// Among its request's queries, or -1 for the prefix. It always comes before the node, so every climb ends.
__device__ __forceinline__ int parent_of(const Problem& problem, const Work& work, int node) {
  return clamp(problem.masks.parents.at(work.first_token + node), -1, node - 1);
}

// What the request's `query`-th token sees. An empty range may have any start.
__device__ __forceinline__ KeyRange range_of(const Problem& problem, const Work& work, int query) {
  const Masks& masks = problem.masks;
  int depth = query;
  if (masks.parents.data) {
    depth = -1;
    for (int node = query; node >= 0; node = parent_of(problem, work, node)) ++depth;
  }
  KeyRange range = {0, max(work.history + min(depth, work.keys - work.history), 0)};
  if (masks.window) range.start = max(range.end - masks.window, 0);
  if (masks.ranges.data) {
    range.start = max(range.start, masks.ranges.clamped(work.keys, work.first_token + query, 0));
    range.end = masks.ranges.clamped(range.end, work.first_token + query, 1);
  }
  return range;
}

// A whole warp records the ranges of an item's rows, and cuts its tiles down to those that some row sees.
template <int kRows>
__device__ __forceinline__ void apply_masks(const Problem& problem, MaskedWork<kRows>& work) {
  const int first_query = static_cast<uint32_t>(work.first_row) / problem.by_group;
  const uint32_t last_row = min(work.first_row + kRows, work.rows) - 1;
  KeyRange any = {work.keys, 0}, all = {0, work.keys};
#pragma unroll 1
  for (uint32_t index = lane(); index < kRows; index += kWarpSize) {
    const KeyRange range = range_of(problem, work, min(work.first_row + index, last_row) / problem.by_group);
    work.ranges[index] = range;
    all = {max(all.start, range.start), min(all.end, range.end)};
    if (range.start < range.end) any = {min(any.start, range.start), max(any.end, range.end)};
  }
  const int first = max(work.first_tile, __reduce_min_sync(kWholeWarp, any.start) / kTileKeys);
  const int end = max(min(work.end_tile, tiles_for(__reduce_max_sync(kWholeWarp, any.end))), first);
  all = {__reduce_max_sync(kWholeWarp, all.start), __reduce_min_sync(kWholeWarp, all.end)};
  __syncwarp();
  if (lane() != 0) return;
  const int tail = problem.masks.parents.data ? min(max((work.history - 1) / kTileKeys, first), end) : end;
  work.first_node = first_query;
  work.nodes = last_row / problem.by_group - first_query + 1;
  work.first_tile = first;
  work.first_tail_tile = tail;
  work.end_tile = tail + (end - tail) * work.nodes;
  work.first_clear_tile = tiles_for(all.start);
  work.first_masked_tile = min(all.end / kTileKeys, tail);
  work.first_gathered_tile = min(work.first_gathered_tile, tail);
}

struct Visit {
  static constexpr int kAllNodes = -1;
  int tile, node;
};

template <int kRows>
__device__ __forceinline__ Visit visit_at(const MaskedWork<kRows>& work, int index) {
  if (index < work.first_tail_tile) return {index, Visit::kAllNodes};
  const uint32_t later = index - work.first_tail_tile, nodes = work.nodes;
  return {static_cast<int>(work.first_tail_tile + later / nodes),
          static_cast<int>(work.first_node + later % nodes)};
}

// The rows to gather, in whole warps. A stage that an earlier node's visit has filled has the prefix's keys
// already, and finite ones past this node's end.
template <typename S>
__device__ __forceinline__ KeyRange rows_to_gather(const Problem& problem, const Work& work, int tile) {
  if constexpr (S::kMasked) {
    const auto& masked = static_cast<const WorkOf<S>&>(work);
    if (const Visit visit = visit_at(masked, tile); visit.node >= masked.first_node + S::kStages) {
      const int first = visit.tile * kTileKeys,
                end = masked.ranges[visit.node * problem.group - work.first_row].end;
      return {max(work.history - 1 - first, 0) / kWarpSize * kWarpSize, min(end - first, kTileKeys)};
    }
  }
  return {0, kTileKeys};
}

// Which of the request's keys belongs in row `slot` of a gathered tile. From `work.keys` on, none does.
template <typename S>
__device__ __forceinline__ uint32_t stored_key(const Problem& problem, const Work& work, int tile, int slot) {
  if constexpr (S::kMasked) {
    const auto& masked = static_cast<const WorkOf<S>&>(work);
    const Visit visit = visit_at(masked, tile);
    const int position = visit.tile * kTileKeys + slot, prefix = work.history - 1;
    if (visit.node == Visit::kAllNodes || position < prefix) return position;
    int node = visit.node,
        above = masked.ranges[max(node * problem.group - work.first_row, 0)].end - 1 - position;
    if (above < 0) return work.keys;
    for (; above > 0 && node > 0; --above) node = parent_of(problem, work, node);
    return prefix + node;
  }
  return tile * kTileKeys + slot;
}

}  // namespace truewarp::hopper
