// A warpgroup that attends. While it takes the softmax of one tile, the tensor cores add the values of the
// tile before. A wide block's two warpgroups also take turns on them, so that they are seldom idle.
#pragma once

#include "mask.cuh"
#include "truewarp/hopper/wgmma.cuh"

namespace truewarp::hopper {

template <typename T, typename S>
class Consumer {
 public:
  __device__ Consumer(const Problem& problem, Shared<S>& shared)
      : problem_(problem),
        shared_(shared),
        warp_(uniform(threadIdx.x / kWarpSize) - kProducerWarps),
        lane_(threadIdx.x % kWarpSize) {}

  __device__ void run() {
    if (warpgroup() == 1) pass_turn();
    for (uint32_t count = 0;; ++count) {
      const Item& work = shared_.work[count % 2];
      shared_.queries_full.wait(count % 2);
      if (uniform(work.rows) == 0) break;
      take_queries();
      attend(work);
      if (uniform(work.parts) > 1) {
        store_partial(work);
      } else {
        store_output(work);
      }
    }
    // The other warpgroup has passed one turn more than this one took.
    if (warpgroup() == 0) take_turn();
  }

 private:
  using Item = WorkOf<S>;

  static constexpr int kLaneRows = S::kLaneRows, kOwnChannels = S::kDim / 4;
  static constexpr int kFirstTurn = 1;  // Each warpgroup waits for its turn at a named barrier of its own.

  __device__ int warpgroup() const { return warp_ / 4; }

  __device__ void take_turn() const {
    if (S::kWide) sync_threads(kFirstTurn + warpgroup(), 2 * kWarpgroupSize);
  }

  __device__ void pass_turn() const {
    if (S::kWide) signal_threads(kFirstTurn + 1 - warpgroup(), 2 * kWarpgroupSize);
  }

  // Among the request's rows, the one that is this warp's `index`-th.
  __device__ uint32_t request_row(const Work& work, int index) const {
    return work.first_row + warp_ * S::kWarpRows + index;
  }

  // Queries stay in registers, since shared memory's bandwidth is nearly all spent on keys and values.
  __device__ void take_queries() {
#pragma unroll
    for (int step = 0; step < S::kDim / kMmaDepth; step += 2) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        uint32_t words[4] = {};
        const uint32_t place =
            place_in_tile<S::kDim>(warp_ * S::kWarpRows + 8 * row + lane_ % 8, 2 * step + lane_ / 8);
        if (row < kLaneRows) load_matrices(words, shared_address(shared_.queries) + place);
#pragma unroll
        for (int i = 0; i < 4; ++i) queries_[step + i / 2][row + i % 2 * 2] = words[i];
      }
    }
    shared_.queries_empty.arrive();
  }

  // Leaves the whole item's values in `values_`, and their summaries in `folded_`.
  __device__ void attend(const Item& work) {
    const int end = uniform(work.end_tile);
    const int first_masked = uniform(work.first_masked_tile),
              first_gathered = uniform(work.first_gathered_tile);
    int tile = uniform(work.first_tile);
    bool has_folded = false, is_fresh = true;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) segment_[row] = folded_[row] = {};
    if constexpr (S::kMasked) {
      first_clear_ = uniform(work.first_clear_tile);
      take_sinks(work);
    }

    if (tile < end) {
      await_buffer(kKeys, tile >= first_gathered);
      take_turn();
      start_scores();
      pass_turn();
      await_products<0>();
      take_scores(work, tile, tile >= first_masked);
      start_weights();
      finish_weights();
      if (++tile < end) await_buffer(kKeys, tile >= first_gathered);

#pragma unroll 1
      while (tile < end) {
        take_turn();
        start_scores();
        shrink_values();
        await_buffer(kValues, tile > first_gathered);
        start_values(is_fresh);

        is_fresh = opens_segment(work, tile);
        Summary ended[kLaneRows];
#pragma unroll
        for (int row = 0; row < kLaneRows; ++row) {
          ended[row] = segment_[row];
          if (is_fresh) segment_[row] = {};
        }
        await_products<1>();
        take_scores(work, tile, tile >= first_masked);
        pass_turn();
        start_weights();
        // Without a branch here, the assembler moves the wait for the values ahead of the softmax.
        if (++tile < end) await_buffer(kKeys, tile >= first_gathered);
        await_values();
        finish_weights();
        if (is_fresh) {
          fold(ended, has_folded);
          park_values();
          has_folded = true;
        }
      }

      shrink_values();
      await_buffer(kValues, end > first_gathered);
      take_turn();
      start_values(is_fresh);
      pass_turn();
      await_values();
    } else {
#pragma unroll
      for (float& value : values_) value = 0.0f;
    }
    fold(segment_, has_folded);
  }

  __device__ void take_sinks(const Work& work) {
    if (!problem_.masks.sinks || work.part != 0) return;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      folded_[row] = sink_summary(problem_.masks.sinks[destination(work, 8 * row + lane_ / 4).head]);
  }

  __device__ bool opens_segment(const Item& work, int tile) const {
    if constexpr (S::kMasked) {
      if (problem_.masks.parents.data) {
        const Visit visit = visit_at(work, tile);
        return uniform(visit.node <= work.first_node && starts_segment(visit.tile));
      }
    }
    return starts_segment(tile);
  }

  __device__ void await_buffer(Operand operand, bool is_gathered) {
    shared_.full[operand][cursors_[operand].stage].wait(cursors_[operand].parity);
    if (is_gathered) publish_shared_memory();
  }

  __device__ uint64_t buffer(Operand operand) const {
    return describe_tile(shared_address(shared_.buffers[operand][cursors_[operand].stage]), kSlabBytes,
                         kBandBytes<S::kDim>);
  }

  __device__ void release(Operand operand) {
    if (elected()) shared_.empty[operand][cursors_[operand].stage].arrive();
    cursors_[operand].advance();
  }

  __device__ void start_scores() {
    const uint64_t keys = buffer(kKeys);
    begin_products();
#pragma unroll
    for (int step = 0; step < S::kDim / kMmaDepth; ++step) {
      const uint32_t bytes = place_in_tile<S::kDim>(0, step * kMmaDepth / kPackSize);
      multiply<T>(scores_, queries_[step], advance_tile(keys, bytes), step > 0);
    }
    commit_products();
  }

  __device__ void start_values(bool is_fresh) {
    const uint64_t values = buffer(kValues);
    pin(values_);
    begin_products();
#pragma unroll
    for (int step = 0; step < kTileKeys / kMmaDepth; ++step) {
      const uint64_t tile = advance_tile(values, place_in_tile<S::kDim>(step * kMmaDepth, 0));
      multiply<T, true>(values_, weights_[step], tile, step > 0 || !is_fresh);
    }
    commit_products();
  }

  __device__ void await_values() {
    await_products<0>();
    pin(values_);
    release(kValues);
  }

  // Which of this lane's columns, two of every 8, lie past a tile's first `seen`. As bits, seven of their
  // predicates cost one instruction.
  __device__ uint32_t hidden_columns(int seen) const {
    const int ahead = max(seen - lane_ % 4 * 2, 0), visible = ahead / 8 * 2 + min(ahead % 8, 2);
    return __funnelshift_lc(0, ~0u, visible);  // Unlike <<, it may shift by 32 or more.
  }

  __device__ uint32_t hidden_from_row(const Item& work, int tile, int index) const {
    if constexpr (S::kMasked) {
      const Visit visit = visit_at(work, tile);
      if (visit.node != Visit::kAllNodes && visit.node != request_row(work, index) / problem_.by_group)
        return ~0u;
      const KeyRange range = work.ranges[warp_ * S::kWarpRows + index];
      const int first = visit.tile * kTileKeys;
      return hidden_columns(range.end - first) | ~hidden_columns(range.start - first);
    }
    return hidden_columns(keys_seen(problem_, work, request_row(work, index)) - tile * kTileKeys);
  }

  // The hardware's own tanh has 11 good bits, which a cap of 50 would turn into errors of 2% in a weight.
  __device__ void cap_scores() {
#pragma unroll
    for (int i = 0; i < kLaneRows * kLaneKeys; ++i) {
      float& score = scores_[accumulator(i / kLaneKeys, i % kLaneKeys)];
      score = tanhf(score * problem_.masks.cap_scale);
    }
  }

  __device__ void take_scores(const Item& work, int tile, bool is_masked) {
    release(kKeys);
    pin(scores_);
    if constexpr (S::kMasked) {
      if (problem_.masks.cap_scale != 0.0f) cap_scores();
      is_masked |= tile < first_clear_;
    }
    if (!is_masked) return;
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const uint32_t hidden = hidden_from_row(work, tile, 8 * row + lane_ / 4);
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        if (hidden & 1u << i) scores_[accumulator(row, i)] = -INFINITY;
      }
    }
  }

  // The weights' registers are in use until the previous tile's values are added. That takes about as long
  // as the first row does here, and the rounding then hides behind the second row's exponentials.
  __device__ void start_weights() {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row)
      shrink_[row] = raise_top(segment_[row], scores_, row, problem_.scale);
    weigh(segment_[0], scores_, 0, problem_.scale, shrink_[0]);
    pin(scores_);
  }

  __device__ void finish_weights() {
    if constexpr (kLaneRows > 1) weigh(segment_[1], scores_, 1, problem_.scale, shrink_[1]);
#pragma unroll
    for (int i = 0; i < kLaneKeys; ++i)
      weights_[i / 4][i % 4] = round_pair<T>(scores_[2 * i], scores_[2 * i + 1]);
  }

  // A narrow block scales its spare rows too. Left alone, they make the assembler serialise the products.
  __device__ void shrink_values() {
#pragma unroll
    for (int i = 0; i < 2 * kOwnChannels; ++i) values_[i] *= shrink_[row_of(i)];
  }

  // The accumulators that are in use, in the order of their registers.
  __device__ static constexpr int row_of(int i) { return i / 2 % kLaneRows; }
  __device__ float& own_value(int i) {
    return values_[accumulator(row_of(i), i / (2 * kLaneRows) * 2 + i % 2)];
  }

  __device__ float4& parked(int first_value) {
    return shared_.folded[warp_][first_value / 4 * kWarpSize + lane_];
  }

  __device__ void park_values() {
#pragma unroll
    for (int i = 0; i < kLaneRows * kOwnChannels; i += 4)
      parked(i) = {own_value(i), own_value(i + 1), own_value(i + 2), own_value(i + 3)};
  }

  // Joins the parked segments, if there are any, with the one in `values_`.
  __device__ void fold(const Summary (&shares)[kLaneRows], bool has_folded) {
    Fold folds[kLaneRows];
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) folds[row].join(folded_[row], whole_row(shares[row]));
    if (S::kMasked && !has_folded && problem_.masks.sinks) {
#pragma unroll
      for (int i = 0; i < kLaneRows * kOwnChannels; ++i) own_value(i) = folds[row_of(i)](0.0f, own_value(i));
    }
    if (!has_folded) return;
#pragma unroll
    for (int i = 0; i < kLaneRows * kOwnChannels; i += 4) {
      const float4 vector = parked(i);
      const float left[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) own_value(i + j) = folds[row_of(i + j)](left[j], own_value(i + j));
    }
  }

  __device__ Query destination(const Work& work, int index) const {
    return query_at(problem_, work, request_row(work, index));
  }

  __device__ void store_partial(const Work& work) {
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const Query to = destination(work, 8 * row + lane_ / 4);
      if (!to.exists) continue;
      float* record = problem_.partial(work.part, to.token, to.head);
#pragma unroll
      for (int i = 0; i < kOwnChannels; i += 2) {
        *reinterpret_cast<float2*>(record + 4 * i + lane_ % 4 * 2) = {values_[accumulator(row, i)],
                                                                      values_[accumulator(row, i + 1)]};
      }
      if (lane_ % 4 == 0) *reinterpret_cast<Summary*>(record + S::kDim) = folded_[row];
      if (lane_ % 4 == 0 && to.head == 0 && work.part == 0) problem_.parts_used[to.token] = work.parts;
    }
  }

  // The rows pass through shared memory, which turns each lane's pairs of channels into whole vectors.
  __device__ void store_output(const Work& work) {
    constexpr int kVectors = S::kDim / kPackSize, kRowVectors = kVectors + 1;
    uint4* staged = reinterpret_cast<uint4*>(shared_.folded[warp_]);
    __syncwarp();
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row) {
      const Finish finish(folded_[row]);
#pragma unroll
      for (int first = 0; first < kVectors; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* pair = values_ + accumulator(row, 2 * (first + i));
          words[i] = round_pair<T>(finish.output(pair[0]), finish.output(pair[1]));
        }
        store_matrices(shared_address(staged + (8 * row + lane_ % 8) * kRowVectors + first + lane_ / 8),
                       words);
      }
      if (!problem_.lse || lane_ % 4 != 0) continue;
      if (const Query to = destination(work, 8 * row + lane_ / 4); to.exists)
        problem_.lse[int64_t{to.token} * problem_.heads() + to.head] = finish.log_sum_exp();
    }
    __syncwarp();
    const Query own = destination(work, lane_ % S::kWarpRows);
    const int64_t own_offset = own.exists ? problem_.out.offset(0, own.token, own.head) : kAbsent;
    if (problem_.parts_used && own.exists && own.head == 0) problem_.parts_used[own.token] = 1;
    for_each_vector<S::kWarpRows, S::kDim>(
        problem_.out, problem_.dim, own_offset,
        [&](auto aligned, int row, int vector, uint16_t* target, bool exists) {
          const uint4* source = staged + row * kRowVectors + vector;
          if constexpr (aligned) {
            const uint4 words = *source;
            if (exists) __stwb(reinterpret_cast<uint4*>(target), words);
          } else if (exists) {
#pragma unroll 1
            for (int i = 0; i < kPackSize; ++i)
              target[i * problem_.out.channel_stride] = reinterpret_cast<const uint16_t*>(source)[i];
          }
        });
    __syncwarp();
  }

  const Problem& problem_;
  Shared<S>& shared_;
  const int warp_, lane_;
  Cursor<S::kStages> cursors_[2];
  int first_clear_;

  uint32_t queries_[S::kDim / kMmaDepth][4], weights_[kTileKeys / kMmaDepth][4];
  float scores_[kTileKeys / 2], values_[S::kDim / 2] = {}, shrink_[kLaneRows];
  Summary segment_[kLaneRows], folded_[kLaneRows];
};

}  // namespace truewarp::hopper
