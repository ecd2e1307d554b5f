// Numbers the items of work on the device, so that one launch, or one graph, serves any lengths.
//
// A row tile's lead folds as many segments as make a block's fair share of the whole batch. Each further
// segment is a part of its own, which is stored apart and folded by the join kernel:
//
//     segments   0  1  2  3  4  5
//     4 parts   [0  1  2][3][4][5]
//
// All the leads come first, and the short items then fill the gaps.
#pragma once

#include "problem.cuh"

namespace truewarp::hopper::latent {

// The tokens before the first request, and those after the last, are two more requests without keys.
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
      const int nearest = min(max(index, 0), problem.requests - 1);
      const int stored = problem.key_counts.clamped(problem.key_capacity, nearest);
      keys_ = index == nearest ? stored : 0;
    }
  }

  __device__ uint32_t row_tiles(const Problem& problem) const {
    return (queries_ * problem.heads + kRows - 1) / kRows;
  }

  __device__ int key_tiles() const { return tiles_for(keys_); }

  __device__ int parts(const Problem& problem, int lead_segments) const {
    return min(max(segment_count(key_tiles()) - lead_segments, 0) + 1, problem.parts);
  }

  // Row tiles that read the same keys run side by side. Late ones see the most keys, so they come first.
  __device__ void describe(const Problem& problem, uint32_t item, int parts, Work& work) const {
    const uint32_t tiles = row_tiles(problem), rank = item / tiles;
    const int part = rank == 0 ? 0 : parts - rank;
    const int last_segment = max(segment_count(key_tiles()) - parts, 0) + part;
    work.request = index_;
    work.first_token = first_token_;
    work.first_row = (tiles - 1 - item % tiles) * kRows;
    work.rows = queries_ * problem.heads;
    work.keys = keys_;
    work.history = problem.causal ? keys_ - queries_ + 1 : keys_;
    work.first_tile = part == 0 ? 0 : segment_start(last_segment);
    work.end_tile =
        min(segment_start(last_segment + 1), tiles_for(keys_seen(problem, work, work.first_row + kRows - 1)));
    work.part = part;
    work.parts = parts;
  }

 private:
  int index_, first_token_, queries_, keys_ = 0;
};

// One warp walks the requests, 32 at a time: once for the leads, and once for the other parts. A block's
// items only ever increase, so it never turns back.
class WorkList {
 public:
  __device__ void next(const Problem& problem, Work& work) {
    // A short decode waits for all this, so a small batch is read only once.
    Request request(problem, first_request_ + lane());
    if (lead_segments_ == 0) {
      lead_segments_ = 1;
      if (problem.parts > 1) plan(problem, request);
      item_ = blockIdx.x;
    } else if (item_ + gridDim.x < dealt_ || !problem.ticket) {
      item_ += gridDim.x;
    } else {
      if (lane() == 0) item_ = atomicAdd(problem.ticket, 1);
      item_ = uniform(item_) + max(dealt_, gridDim.x);
    }
    while (true) {
      const uint32_t leads = request.row_tiles(problem), parts = request.parts(problem, lead_segments_);
      const uint32_t items = is_past_leads_ ? leads * (parts - 1) : leads;
      const uint32_t all = __reduce_add_sync(kWholeWarp, items);
      if (item_ - first_item_ < all) {
        // Wild offsets may make these sums wrap, but whatever passes this test is still a real item.
        const uint32_t own = item_ - first_item_ - sum_before(items);
        if (lane() == __ffs(__ballot_sync(kWholeWarp, own < items)) - 1)
          request.describe(problem, is_past_leads_ ? leads + own : own, parts, work);
        return;
      }
      first_item_ += all;
      if (first_request_ + kWarpSize <= problem.requests) {
        first_request_ += kWarpSize;
      } else if (is_past_leads_ || problem.parts == 1) {
        break;
      } else {
        is_past_leads_ = true;
        if (first_request_ == -1) continue;
        first_request_ = -1;
      }
      request = Request(problem, first_request_ + lane());
    }
    if (lane() == 0) work.rows = 0;
  }

 private:
  __device__ static uint32_t sum_before(uint32_t own) {
    uint32_t sum = own;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kWholeWarp, sum, distance);
      if (lane() >= distance) sum += earlier;
    }
    return sum - own;
  }

  // With more leads than blocks, a block's share is divided among the several leads that it takes.
  __device__ void plan(const Problem& problem, Request request) {
    uint32_t leads = 0, tiles = 0, longest = 0;
    for (int first = -1;;) {
      leads += request.key_tiles() > 0 ? request.row_tiles(problem) : 0;
      tiles += request.key_tiles() * request.row_tiles(problem);
      longest = max(longest, request.key_tiles());
      if ((first += kWarpSize) >= problem.requests) break;
      request = Request(problem, first + lane());
    }
    leads = __reduce_add_sync(kWholeWarp, leads);
    const float blocks = gridDim.x, rounds = ceilf(__fdividef(leads, blocks));
    const float share = __fdividef(__reduce_add_sync(kWholeWarp, tiles), blocks * rounds);
    lead_segments_ = segment_count(fminf(fmaxf(share, 1.0f), INT32_MAX / kTileKeys));
    // Leads that are taken in turn stay in step with the neighbour that reads the same keys. That is fair
    // if there are parts enough to keep every lead within its share.
    if (segment_count(__reduce_max_sync(kWholeWarp, longest)) < lead_segments_ + problem.parts)
      dealt_ = leads;
  }

  int lead_segments_ = 0, first_request_ = -1;
  bool is_past_leads_ = false;
  uint32_t first_item_ = 0, item_ = 0;
  uint32_t dealt_ = 0;  // Blocks take this many items in turn, and draw tickets for the rest.
};

}  // namespace truewarp::hopper::latent
