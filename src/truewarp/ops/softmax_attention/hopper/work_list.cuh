// Numbers the items of work on the device, so that one launch, or one graph, serves any lengths.
//
// When row tiles are too few to fill the GPU, a request's segments are dealt out to parts, which are stored
// apart and folded by the join kernel. The first part folds any surplus itself. That is still a fold from
// left to right, so any number of parts gives the same bits:
//
//     segments   0  1  2  3  4  5
//     4 parts   [0  1  2][3][4][5]
#pragma once

#include "mask.cuh"

namespace truewarp::hopper {

// Heads run side by side while their keys and values together fit well within the L2 cache.
constexpr int64_t kCachedBytes = 16 << 20;

// The tokens before the first request, and those after the last, are two more requests without keys.
template <typename S>
class Request {
 public:
  __device__ Request(const Problem& problem, int index) : index_(index) {
    const auto offset = [&](int request) {
      const int stored =
          problem.query_offsets.clamped(problem.tokens, min(max(request, 0), problem.requests));
      return request < 0 ? 0 : request > problem.requests ? problem.tokens : stored;
    };
    first_token_ = offset(index);
    queries_ = max(offset(index + 1) - first_token_, 0);
    if (problem.requests > 0) {
      const int nearest = min(max(index, 0), problem.requests - 1), is_packed = !problem.page_size;
      const int own = problem.key_extents.clamped(problem.key_capacity, nearest);
      const int end = problem.key_extents.clamped(problem.key_capacity, nearest + is_packed);
      first_key_ = is_packed ? own : 0;
      keys_ = index == nearest ? max(end - first_key_, 0) : 0;
    }
    row_tiles_ = (queries_ * problem.group + S::kRows - 1) / S::kRows;
    const int spare_segments = segment_count(tiles_for(keys_)) - segment_count(problem.lead_tiles);
    parts_ = min(max(spare_segments, 0) + 1, problem.parts);
    if (S::kMasked && problem.masks.window) {
      const int first_tile = max(max(keys_ - queries_ + 1, 0) - problem.masks.window, 0) / kTileKeys;
      parts_ = max(min(parts_, segment_count(tiles_for(keys_)) - segment_of(first_tile)), 1);
    }
  }

  __device__ uint32_t items(const Problem& problem) const {
    return static_cast<uint32_t>(row_tiles_) * parts_ * problem.kv_heads;
  }

  // Late rows see the most keys, so they come first, and the short items fill the gaps at the end.
  __device__ void describe(const Problem& problem, uint32_t item, Work& work) const {
    uint32_t together = problem.kv_heads;
    while (row_tiles_ > 1 && together % 2 == 0 && int64_t{keys_} * together * 4 * S::kDim > kCachedBytes)
      together /= 2;
    const auto digit = [&](uint32_t base) -> int {
      const uint32_t value = item % base;
      item /= base;
      return value;
    };
    const int head = digit(together), part = digit(parts_);
    const int first_row = (row_tiles_ - 1 - digit(row_tiles_)) * S::kRows;
    const int history = problem.causal ? keys_ - queries_ + 1 : keys_;
    const int last_segment = max(segment_count(tiles_for(keys_)) - parts_, 0) + part;

    work.request = index_;
    work.kv_head = item * together + head;
    work.first_token = first_token_;
    work.first_row = first_row;
    work.rows = queries_ * problem.group;
    work.first_key = first_key_;
    work.keys = keys_;
    work.history = history;
    work.first_tile = part == 0 ? 0 : segment_start(last_segment);
    work.end_tile =
        min(segment_start(last_segment + 1), tiles_for(keys_seen(problem, work, first_row + S::kRows - 1)));
    work.first_masked_tile = keys_seen(problem, work, first_row) / kTileKeys;
    work.first_gathered_tile = problem.box_keys ? keys_ / kTileKeys : 0;
    work.part = part;
    work.parts = parts_;
  }

 private:
  int index_, first_token_, queries_, first_key_ = 0, keys_ = 0, row_tiles_, parts_;
};

// One warp walks the requests, 32 at a time. A block's items only ever increase, so it never turns back.
template <typename S>
class WorkList {
 public:
  __device__ void next(const Problem& problem, bool is_first, Work& work) {
    if (is_first) {
      item_ = blockIdx.x;
    } else {
      if (problem.ticket && lane() == 0) item_ = atomicAdd(problem.ticket, 1);
      item_ = uniform(item_) + gridDim.x;
    }
    for (; first_request_ <= problem.requests; first_request_ += kWarpSize) {
      const Request<S> request(problem, first_request_ + lane());
      const uint32_t items = request.items(problem);
      uint32_t end = items;
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        const uint32_t earlier = __shfl_up_sync(kWholeWarp, end, distance);
        if (lane() >= distance) end += earlier;
      }
      // Wild offsets may make these sums wrap, but whatever passes this test is still a real item.
      const uint32_t own = item_ - (first_item_ + end - items);
      if (const uint32_t owners = __ballot_sync(kWholeWarp, own < items)) {
        if (lane() == __ffs(owners) - 1) request.describe(problem, own, work);
        if constexpr (S::kMasked) {
          __syncwarp();
          apply_masks(problem, static_cast<WorkOf<S>&>(work));
        }
        return;
      }
      first_item_ += __shfl_sync(kWholeWarp, end, kWarpSize - 1);
    }
    if (lane() == 0) work.rows = 0;
  }

 private:
  int first_request_ = -1;
  uint32_t first_item_ = 0, item_ = 0;
};

}  // namespace truewarp::hopper
