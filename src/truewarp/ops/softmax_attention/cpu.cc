// Attention over packed or paged keys. The plan says who computes what, online_softmax.h holds the
// arithmetic, and this file carries tensors to and from it.
#include <atomic>

#include "truewarp/cpu/attention_plan.h"
#include "truewarp/cpu/online_softmax.h"
#include "truewarp/cpu/pages.h"

namespace truewarp {
namespace {

// Where each key and value of a tile starts.
template <typename T>
struct TilePlaces {
  int64_t count;
  const T *keys[kTileKeys], *values[kTileKeys];
};

// Finds a request's keys and values.
template <typename T>
class History {
 public:
  History(Tensor k, Tensor v, const MaybeTensor& page_table)
      : keys_(k), values_(v), paged_(page_table.has_value()), pages_(k.size(0)), page_size_(k.size(1)) {
    if (!paged_) return;
    page_table_ = Indices(page_table.value());
    table_width_ = page_table.value().size(1);
  }

  // Finds the tile that starts at position `first`. It is empty past the block's last key.
  void locate(const Plan& plan, const Block& block, int64_t first, TilePlaces<T>& tile) const {
    tile.count = clamp(block.keys - first, 0, kTileKeys);
    place(block, first, 0, tile.count, tile);
    if (!plan.has_trees) return;
    // A node finds its ancestors where plain decode would have put them: right after the prefix, by depth.
    int64_t node = block.first_row / plan.group - block.request.first_token, index = block.keys - 1 - first;
    for (; node >= 0 && index >= 0; node = plan.parent(block.request, node), --index) {
      if (index < tile.count) place(block, block.request.prefix() + node - index, index, index + 1, tile);
    }
  }

  // Copies the tile at `places`, and meanwhile asks for the `next` one.
  void fetch(const TilePlaces<T>& places, const TilePlaces<T>& next, TileAttention& tile) const {
    Row<const T> key = keys_.row(0, 0, 0), value = values_.row(0, 0, 0);
    // Scores come in whole panels. The last key stands in for the slots after it, which may hold anything.
    for (int64_t first = 0; first < round_up(places.count, kPanelWidth); first += kLanes) {
      const T* starts[kLanes];
      for (int64_t index = first; index < first + kLanes; ++index) {
        starts[index - first] = places.keys[std::min(index, places.count - 1)];
        if (index < next.count) prefetch(next.keys[index], key.width);
      }
      tile.take_keys(first, starts, key.step);
    }
    for (int64_t index = 0; index < places.count; ++index) {
      if (index < next.count) prefetch(next.values[index], value.width);
      value.data = places.values[index];
      tile.take_value(index, value);
    }
  }

 private:
  // Gives the tile's rows from `index` to `stop` the keys that they have in a tile that starts at `first`.
  void place(const Block& block, int64_t first, int64_t index, int64_t stop, TilePlaces<T>& tile) const {
    while (index < stop) {
      int64_t page = 0, slot = block.request.first_key + first + index, end = stop;
      if (paged_) {
        page = clamp(page_table_[block.request.index * table_width_ + slot / page_size_], 0, pages_ - 1);
        slot %= page_size_;
        end = std::min(end, index + page_size_ - slot);
      }
      for (; index < end; ++index, ++slot) {
        tile.keys[index] = keys_.row(page, slot, block.kv_head).data;
        tile.values[index] = values_.row(page, slot, block.kv_head).data;
      }
    }
  }

  Pages<const T> keys_, values_;
  bool paged_;
  int64_t pages_, page_size_, table_width_ = 0;
  Indices page_table_;
};

template <typename T>
struct Attention {
  const Plan& plan;
  Rows<const T> q;
  History<T> history;
  Rows<T> out;
  Elements<float> lse;
  int64_t heads;
  float scale, cap_scale;
  Elements<float> sinks;

  void run() const {
    std::vector<SoftmaxState> partials;
    for (int64_t block : plan.partial_blocks) partials.push_back(new_state(plan.blocks[block].rows));
    std::atomic<size_t> next_job = 0;
    run_workers(plan.workers, [&](int) { take_jobs(next_job, partials); });
    fold_partials(partials);
    clear_unowned_tokens();
  }

  SoftmaxState new_state(int64_t rows) const { return {rows, q.width(), scale}; }

  float sink(int64_t head) const { return sinks ? sinks[head] : -INFINITY; }

  // Where a block's row lies in q, out and lse.
  int64_t tensor_row(const Block& block, int64_t row) const {
    row += block.first_row;
    return row / plan.group * heads + block.kv_head * plan.group + row % plan.group;
  }

  __attribute__((noinline)) void take_jobs(std::atomic<size_t>& next_job,
                                           std::vector<SoftmaxState>& partials) const {
    TileAttention tile(plan.max_rows, q.width(), cap_scale);
    SoftmaxState segment = new_state(plan.max_rows), total = new_state(plan.max_rows);
    for (size_t index = next_job++; index < plan.jobs.size(); index = next_job++) {
      const Job& job = plan.jobs[index];
      const Block& block = plan.blocks[job.block];
      for (int64_t row = 0; row < block.rows; ++row) tile.take_query(row, q[tensor_row(block, row)]);
      if (job.partial != Plan::kWhole) {
        attend_segment(block, job.first_key, tile, partials[job.partial]);
        continue;
      }
      attend_segment(block, job.first_key, tile, total);
      for (int64_t start = segment_end(job.first_key); start < block.keys; start = segment_end(start)) {
        attend_segment(block, start, tile, segment);
        total.fold(segment, block.rows);
      }
      finish(block, total);
    }
  }

  void attend_segment(const Block& block, int64_t start, TileAttention& tile, SoftmaxState& state) const {
    KeyRange seen[kMaxBlockRows];
    Visible visible[kMaxBlockRows];
    for (int64_t row = 0; row < block.rows; ++row)
      seen[row] = plan.keys_seen(block.request, block.first_row + row);
    state.clear(block.rows);
    TilePlaces<T> both[2], *places = &both[0], *next = &both[1];
    const int64_t first = std::max(start, block.start / kTileKeys * kTileKeys);
    history.locate(plan, block, first, *places);
    for (int64_t key = first; key < std::min(segment_end(start), block.keys); key += kTileKeys) {
      for (int64_t row = 0; row < block.rows; ++row) {
        const int start = clamp(seen[row].start - key, 0, kTileKeys),
                  end = clamp(seen[row].end - key, 0, kTileKeys);
        visible[row] = start < end ? Visible{start, end} : Visible{};
      }
      history.locate(plan, block, key + kTileKeys, *next);
      history.fetch(*places, *next, tile);
      std::swap(places, next);
      tile.attend(block.rows, visible, state);
    }
  }

  void fold_partials(std::vector<SoftmaxState>& partials) const {
    for (size_t first = 0, next; first < partials.size(); first = next) {
      const int64_t index = plan.partial_blocks[first];
      for (next = first + 1; next < partials.size() && plan.partial_blocks[next] == index; ++next) {
        partials[first].fold(partials[next], plan.blocks[index].rows);
      }
      finish(plan.blocks[index], partials[first]);
    }
  }

  void finish(const Block& block, const SoftmaxState& state) const {
    for (int64_t row = 0; row < block.rows; ++row) {
      const int64_t target = tensor_row(block, row);
      if (plan.owners[target / heads] != block.request.index) continue;
      const float log_sum = state.finish(row, out[target], sink(target % heads));
      if (lse) lse[target] = std::isnan(log_sum) ? NAN : log_sum;
    }
  }

  void clear_unowned_tokens() const {
    const T zero = {};
    for (size_t token = 0; token < plan.owners.size(); ++token) {
      for (int64_t head = 0; plan.owners[token] == Plan::kNobody && head < heads; ++head) {
        copy({&zero, out.width(), 0, false}, out[token * heads + head]);
        if (lse) lse[token * heads + head] = sink(head);
      }
    }
  }
};

// The lengths can be read here at no cost, so the two hints about them go unused.
void attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor key_extents, MaybeTensor page_table,
               bool causal, double scale, int64_t /*max_seqlen_q*/, int64_t /*max_seqlen_k*/, int64_t window,
               double soft_cap, MaybeTensor sinks, MaybeTensor key_ranges, MaybeTensor parents, Tensor out,
               MaybeTensor lse) {
  const Plan plan(q, k, cu_seqlens_q, key_extents, page_table, causal, {window, key_ranges, parents});
  const float outer_scale = soft_cap ? soft_cap : scale, cap_scale = soft_cap ? scale / soft_cap : 0;
  switch_float(q, [&](auto element) {
    using T = decltype(element);
    Attention<T>{plan,
                 Rows<const T>(q),
                 History<T>(k, v, page_table),
                 Rows<T>(out),
                 Elements<float>(lse),
                 q.size(1),
                 outer_scale,
                 cap_scale,
                 Elements<float>(sinks)}
        .run();
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(attention, attention);

}  // namespace truewarp
