// `rms_norm`, `rope` and `write_kv` in one launch, made of their own arithmetic and rounding. A team of the
// norm's size takes a group of heads. A token's groups are those of q, then of k, and then of v.
#pragma once

#include "../normalization/normalize.cuh"
#include "../rotary/rotate.cuh"
#include "slots.cuh"

namespace truewarp::kv_cache {

// One of q, k and v. The output for q counts as a cache with one page, in which a token has its own row.
template <typename T>
struct Part {
  uint32_t first_group = 0, heads;
  RowArray<T, 2> in;
  RowArray<T, 1> weight;
  RowArray<T, 3> out;

  Part(Tensor input, const MaybeTensor& weights, const MaybeTensor& output)
      : heads(input.size(1)), in(input), weight(weights), out(output) {}

  bool is_whole() const {
    return in_whole_packs(in) && (!out || in_whole_packs(out)) && (!weight || in_whole_packs(weight));
  }
};

template <typename T>
struct Fused {
  using Element = T;

  bool normed;
  Norm norm;
  Slots cache_slots;
  AngleTable table;
  Indices positions, slots;
  Part<T> parts[3];
  Teams teams = {};
  Divisor groups = {};

  // Whether `in_registers` can serve, if all heads of a part have the same weight and pairs are halves apart.
  bool fits_registers() const {
    const int64_t dim = parts[0].in.width(), team = norm_team_size(dim);
    bool fits = 2 * table.pairs() == dim && table.pairs() == team * kPackSize && team <= kWarpSize;
    for (const Part<T>& part : parts) fits &= part.is_whole();
    return fits && table.is_whole();
  }

  // Stores a member's two packs of a head.
  __device__ void store(int part, Place place, uint32_t head, const HeldPacks<T>& packs) const {
    T* out = parts[part].out.row(place.page, place.row, head).data + teams.member() * kPackSize;
    store_whole(out, packs[0], place.exists);
    store_whole(out + teams.size() * kPackSize, packs[1], place.exists);
  }
};

// What one team has to do. A spare team reads the first group, and like one without a slot stores nothing.
template <typename T>
class Group {
 public:
  __device__ explicit Group(const Fused<T>& fused)
      : fused_(fused), exists_(fused.teams.has(fused.teams.index())) {
    const uint32_t team = exists_ ? fused.teams.index() : 0;
    token_ = team / fused.groups;
    index_ = team % fused.groups;
    part_ = (index_ >= fused.parts[1].first_group) + (index_ >= fused.parts[2].first_group);
  }

  __device__ uint32_t token() const { return token_; }
  __device__ const Part<T>& part() const { return fused_.parts[part_]; }
  __device__ int part_index() const { return part_; }
  __device__ uint32_t index_in_part() const { return index_ - part().first_group; }
  __device__ bool is_value() const { return part_ == 2; }

  __device__ Place place(uint64_t slot) const {
    const Place cached = fused_.cache_slots.find(exists_ ? slot : UINT64_MAX);
    return part_ == 0 ? Place{exists_, 0, token_} : cached;
  }

 private:
  const Fused<T>& fused_;
  bool exists_;
  uint32_t token_, index_;
  int part_;
};

// With room for fewer on a multiprocessor, a large grid falls short of the memory's bandwidth.
constexpr int kResidentBlocks = 6;

// If a head is all rotated, in halves, and fills a team within a warp, then the two packs that a member holds
// for the norm are the two that hold its pairs. The head never leaves the registers. All heads of a part
// must have the same weight. `F` is `Fused`, or extends it with another way to `store`.
template <typename F, int kHeads>
__global__ void __launch_bounds__(kTeamBlockThreads, kResidentBlocks)
    in_registers(const __grid_constant__ F fused) {
  using T = typename F::Element;
  admit_next_kernel();
  const Group<T> group(fused);
  const Part<T>& part = group.part();
  const int column = fused.teams.member() * kPackSize, half = fused.teams.size() * kPackSize;
  const auto load_head = [&](const T* head) {
    return HeldPacks<T>{load_whole(head + column), load_whole(head + column + half)};
  };
  uint32_t heads[kHeads];
  const T* in[kHeads];
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    heads[i] = head_in_group<kHeads>(group.index_in_part(), i, part.heads);
    in[i] = part.in.row(group.token(), heads[i]).data;
    compute_now(in[i] + column);
  }
  const StoredIndex stored_position(fused.positions, group.token()), stored_slot(fused.slots, group.token());
  const bool leads = group.index_in_part() == 0;
  stored_position.prefetch(leads);
  stored_slot.prefetch(leads);
  Share<kHeldPacks, true>{column, half}.prefetch(part.weight.first(),
                                                 leads && group.token() == 0 && part.weight);

  await_inputs();
  const LoadedIndex position = stored_position.load(), slot = stored_slot.load();
  HeldPacks<T> packs[kHeads], weights = {};
#pragma unroll
  for (int i = 0; i < kHeads; ++i) packs[i] = load_head(in[i]);
  if (part.weight) weights = load_head(part.weight.first().data);
  scheduling_fence();
  const Angles angles = fused.table.at(position.value(), Share<1, true>{column, 0});
  const Place place = group.place(slot.value());
  if (fused.normed) {
    float scales[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const float squares = sum_of_squares(packs[i][0]) + sum_of_squares(packs[i][1]);
      scales[i] = fused.norm.scale(warp_reduce(squares, Sum{}, fused.teams.size()));
    }
    if (!group.is_value()) {
#pragma unroll
      for (int i = 0; i < kHeads; ++i) packs[i] = fused.norm.scaled(packs[i], scales[i], weights);
    }
  }
#pragma unroll
  for (int i = 0; i < kHeads; ++i) {
    if (!group.is_value()) packs[i] = rotated<false>(packs[i], angles);
    fused.store(group.part_index(), place, heads[i], packs[i]);
  }
}

template <typename F>
void launch_groups(void (*kernel)(F), Tensor q, int heads_per_group, F fused) {
  uint32_t groups = 0;
  for (auto& part : fused.parts) {
    part.first_group = groups;
    groups += ceil_div(part.heads, heads_per_group);
  }
  fused.groups = Divisor(groups);
  fused.teams = Teams(q.size(0) * groups, norm_team_size(q.size(2)));
  const int threads = fused.teams.block_threads();
  launch(kernel, q, fused.teams.blocks(threads), threads, fused);
}

inline bool has_weights_per_head(const MaybeTensor& q_weight, const MaybeTensor& k_weight) {
  return q_weight.has_value() && (q_weight.value().ndim() > 1 || k_weight.value().ndim() > 1);
}

}  // namespace truewarp::kv_cache
