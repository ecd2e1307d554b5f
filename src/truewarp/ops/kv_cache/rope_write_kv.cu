// `rms_norm`, `rope` and `write_kv` in one launch, made of their own arithmetic and rounding. A team of the
// norm's size takes a group of heads. A token's groups are those of q, then of k, and then of v.
#include "../normalization/normalize.cuh"
#include "../rotary/rotate.cuh"
#include "slots.cuh"

namespace truewarp {
namespace {

// One of q, k and v. The output for q counts as a cache with one page, in which a token has its own row.
template <typename T>
struct Part {
  uint32_t first_group = 0, heads;
  RowArray<T, 2> in;
  RowArray<T, 1> weight;
  RowArray<T, 3> out;

  Part(Tensor input, const MaybeTensor& weights, Tensor output)
      : heads(input.size(1)), in(input), weight(weights), out(output) {}

  bool is_whole() const { return in_whole_packs(in, out) && (!weight || in_whole_packs(weight)); }
};

template <typename T>
struct Fused {
  bool normed;
  Norm norm;
  Slots cache_slots;
  AngleTable table;
  Indices positions, slots;
  Part<T> parts[3];
  Teams teams = {};
  Divisor groups = {};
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
// must have the same weight.
template <typename T, int kHeads>
__global__ void __launch_bounds__(kTeamBlockThreads, kResidentBlocks)
    in_registers(const __grid_constant__ Fused<T> fused) {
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
    T* out = part.out.row(place.page, place.row, heads[i]).data + column;
    store_whole(out, packs[i][0], place.exists);
    store_whole(out + half, packs[i][1], place.exists);
  }
}

// Any other head is a group of its own. It is normalised into its place in the output or the cache, and
// rotated there.
template <typename T, bool kInterleaved>
__global__ void __launch_bounds__(kMaxThreads) through_memory(const __grid_constant__ Fused<T> fused) {
  admit_next_kernel();
  const Group<T> group(fused);
  const Part<T>& part = group.part();
  const uint32_t head = group.index_in_part();
  const int first = fused.teams.member() * kPackSize, stride = fused.teams.size() * kPackSize;
  Row<T> in = part.in.row(group.token(), head);

  await_inputs();
  const Place place = group.place(fused.slots[group.token()]);
  const Row<T> out = part.out.row(place.page, place.row, head);
  if (fused.normed) {
    const Share<kHeldPacks, false> share{place.exists && !group.is_value() ? first : in.width, stride};
    fused.norm.normalize(share, [&](auto each) { return each.load(in); }, in, part.weight.row(head), out);
    if (!group.is_value()) in = out;
    __syncthreads();
  }
  if (!place.exists) return;
  // Values have no pairs, and are copied as the rest of any head is.
  const int64_t position = fused.positions[group.token()], pairs = group.is_value() ? 0 : fused.table.pairs();
#pragma unroll 1
  for (int64_t pair = first; pair < pairs || pair < in.width - 2 * pairs; pair += stride) {
    const PairShare<kInterleaved, false> share{{pair, 0}, pairs};
    if (pair < pairs)
      share.store(out, rotated<kInterleaved>(share.load(in), fused.table.at(position, share.own)));
    share.copy_rest(in, out);
  }
}

template <typename T>
void launch_groups(void (*kernel)(Fused<T>), Tensor q, int heads_per_group, Fused<T> fused) {
  uint32_t groups = 0;
  for (Part<T>& part : fused.parts) {
    part.first_group = groups;
    groups += ceil_div(part.heads, heads_per_group);
  }
  fused.groups = Divisor(groups);
  fused.teams = Teams(q.size(0) * groups, norm_team_size(q.size(2)));
  const int threads = fused.teams.block_threads();
  launch(kernel, q, fused.teams.blocks(threads), threads, fused);
}

void rope_write_kv(Tensor q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor slots,
                   MaybeTensor q_weight, MaybeTensor k_weight, double eps, bool interleaved, Tensor q_out,
                   Tensor k_cache, Tensor v_cache) {
  const AngleTable table(cos_sin);
  const int64_t dim = q.size(2), team = norm_team_size(dim);
  const bool normed = q_weight.has_value();
  const bool per_head = normed && (q_weight.value().ndim() > 1 || k_weight.value().ndim() > 1);
  const bool pairs_are_held = !interleaved && 2 * table.pairs() == dim && table.pairs() == team * kPackSize;
  switch_float(q, [&](auto element) {
    using T = decltype(element);
    const Fused<T> fused{normed,
                         Norm(dim, eps, 0.0),
                         Slots(k_cache),
                         table,
                         Indices(positions),
                         Indices(slots),
                         {{q, q_weight, q_out}, {k, k_weight, k_cache}, {v, {}, v_cache}}};
    bool fits = pairs_are_held && team <= kWarpSize && !per_head && table.is_whole();
    for (const Part<T>& part : fused.parts) fits &= part.is_whole();
    switch_schedule<kBulkHeads>(fits, q.size(0) * (q.size(1) + 2 * k.size(1)) * team, [&](auto schedule) {
      constexpr int kHeads = decltype(schedule)::kUnits;
      if constexpr (decltype(schedule)::kWhole) {
        launch_groups(in_registers<T, kHeads>, q, kHeads, fused);
      } else {
        launch_groups(interleaved ? through_memory<T, true> : through_memory<T, false>, q, kHeads, fused);
      }
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope_write_kv, rope_write_kv);

}  // namespace truewarp
