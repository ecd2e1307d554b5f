// Cuts a call to attention into jobs for threads. Nothing decided here changes a bit of the result.
#pragma once

#include <algorithm>
#include <vector>

#include "truewarp/cpu/threads.h"
#include "truewarp/tensors.h"

namespace truewarp {

constexpr int64_t kMaxBlockRows = 96;

// The segments start at 0, 256, 512, 1024 and then every 1024.
constexpr int64_t segment_end(int64_t start) { return start + clamp(start, 256, 1024); }

constexpr int64_t segment_holding(int64_t key) {
  return key < 512 ? key / 256 * 256 : key < 1024 ? 512 : key / 1024 * 1024;
}

// The positions of the keys that a query sees. It may be empty.
struct KeyRange {
  int64_t start, end;
};

// Each is off when it is zero or absent.
struct Masks {
  int64_t window;
  MaybeTensor key_ranges, parents;
};

// Every field lies within its tensor, whatever the caller's offsets held.
struct Request {
  int64_t index;
  int64_t first_token, end_token;
  int64_t first_key, keys;  // Paged keys have no offset.

  // The keys before those of its queries.
  int64_t prefix() const { return keys - (end_token - first_token); }
};

// Consecutive rows of one request and one head of keys. Row r is head `r % group` of that head's
// group, in token `r / group`.
struct Block {
  Request request;
  int64_t kv_head, first_row, rows;
  int64_t start, keys;  // No row sees a key before `start`, or from `keys` on.
};

// All the keys of a block, or the one segment at `first_key`, whose state is kept as result `partial`.
struct Job {
  int64_t block, first_key, partial;
  double work;
};

class Plan {
 public:
  Plan(Tensor q, Tensor k, Tensor cu_seqlens_q, Tensor key_extents, const MaybeTensor& page_table,
       bool causal, const Masks& masks)
      : group(q.size(1) / k.size(-2)),
        owners(q.size(0), kNobody),
        causal_(causal),
        window_(masks.window),
        dim_(q.size(2)) {
    if ((has_ranges_ = masks.key_ranges.has_value())) key_ranges_ = Indices(masks.key_ranges.value());
    if ((has_trees = masks.parents.has_value())) parents_ = Indices(masks.parents.value());
    const Indices offsets(cu_seqlens_q), extents(key_extents);
    for (int64_t index = 0; index + 1 < cu_seqlens_q.size(0); ++index) {
      Request request = {index, clamp(offsets[index], 0, q.size(0)), clamp(offsets[index + 1], 0, q.size(0)),
                         0, 0};
      if (page_table.has_value()) {
        request.keys = clamp(extents[index], 0, page_table.value().size(1) * k.size(1));
      } else {
        request.first_key = clamp(extents[index], 0, k.size(0));
        request.keys = clamp(extents[index + 1], request.first_key, k.size(0)) - request.first_key;
      }
      if (request.keys > 0 && request.first_token < request.end_token) add_blocks(request, k.size(-2));
    }
    add_jobs();
  }

  KeyRange keys_seen(const Request& request, int64_t row) const {
    const int64_t token = row / group;
    int64_t depth = token - request.first_token;
    if (has_trees) {
      int64_t node = depth;
      for (depth = 0; (node = parent(request, node)) >= 0;) ++depth;
    }
    KeyRange range = {0, causal_ ? std::max<int64_t>(request.prefix() + depth + 1, 0) : request.keys};
    if (window_) range.start = std::max<int64_t>(range.end - window_, 0);
    if (!has_ranges_) return range;
    return {clamp(key_ranges_[2 * token], range.start, request.keys),
            clamp(key_ranges_[2 * token + 1], 0, range.end)};
  }

  // Among its request's queries, or -1 for the prefix. It always comes before the node, so every climb ends.
  int64_t parent(const Request& request, int64_t node) const {
    return clamp(parents_[request.first_token + node], -1, node - 1);
  }

  static constexpr int64_t kNobody = -1, kWhole = -1;

  const int64_t group;
  // The request that writes each token. Offsets that overlap give it to the last, as the reference does.
  std::vector<int64_t> owners;
  std::vector<Block> blocks;
  std::vector<Job> jobs;                // The longest first.
  std::vector<int64_t> partial_blocks;  // The block of each partial result, a block's segments in order.
  int64_t max_rows = 0;
  int workers = 1;
  bool has_trees;

 private:
  void add_blocks(const Request& request, int64_t kv_heads) {
    std::fill(owners.begin() + request.first_token, owners.begin() + request.end_token, request.index);
    const int64_t end = request.end_token * group;
    for (int64_t row = request.first_token * group, rows; row < end; row += rows) {
      // Each node of a tree has keys of its own, and so blocks of its own.
      rows = std::min(kMaxBlockRows, has_trees ? group - row % group : end - row);
      max_rows = std::max(max_rows, rows);
      KeyRange any = {request.keys, 0};
      for (int64_t next = row; next < row + rows; next += group - next % group) {
        const KeyRange own = keys_seen(request, next);
        if (own.start < own.end) any = {std::min(any.start, own.start), std::max(any.end, own.end)};
      }
      for (int64_t head = 0; head < kv_heads; ++head) {
        blocks.push_back({request, head, row, rows, std::min(any.start, any.end), any.end});
      }
    }
  }

  // Reading a key and its value, and then a little for each row.
  double work(const Block& block, int64_t keys) const { return keys * dim_ * (2 + block.rows / 2.0); }

  void add_jobs() {
    double total = 0;
    for (const Block& block : blocks) total += work(block, block.keys - block.start);
    workers = workers_for(total);
    for (int64_t index = 0; index < static_cast<int64_t>(blocks.size()); ++index) {
      const Block& block = blocks[index];
      // Only a block that is a large part of one thread's share is worth the memory for partial results.
      const int64_t first = segment_holding(block.start);
      const double whole = work(block, block.keys - block.start);
      const bool split = workers > 1 && block.keys > segment_end(first) && whole > total / (4 * workers);
      if (!split) jobs.push_back({index, first, kWhole, whole});
      for (int64_t start = first; split && start < block.keys; start = segment_end(start)) {
        const int64_t end = std::min(segment_end(start), block.keys), partial = partial_blocks.size();
        jobs.push_back({index, start, partial, work(block, end - start)});
        partial_blocks.push_back(index);
      }
    }
    std::stable_sort(jobs.begin(), jobs.end(), [](const Job& a, const Job& b) { return a.work > b.work; });
  }

  const bool causal_;
  const int64_t window_, dim_;
  bool has_ranges_;
  Indices key_ranges_, parents_;
};

}  // namespace truewarp
