#include "fused.cuh"

namespace truewarp::kv_cache {
namespace {

// A head that does not fit in registers is a group of its own. It is normalised into its place in the output
// or the cache, and rotated there.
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

void rope_write_kv(Tensor q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor slots,
                   MaybeTensor q_weight, MaybeTensor k_weight, double eps, bool interleaved, Tensor q_out,
                   Tensor k_cache, Tensor v_cache) {
  const int64_t dim = q.size(2), team = norm_team_size(dim);
  switch_float(q, [&](auto element) {
    using T = decltype(element);
    const Fused<T> fused{q_weight.has_value(),
                         Norm(dim, eps, 0.0),
                         Slots(k_cache),
                         AngleTable(cos_sin),
                         Indices(positions),
                         Indices(slots),
                         {{q, q_weight, q_out}, {k, k_weight, k_cache}, {v, {}, v_cache}}};
    const bool fits = !interleaved && !has_weights_per_head(q_weight, k_weight) && fused.fits_registers();
    switch_schedule<kBulkHeads>(fits, q.size(0) * (q.size(1) + 2 * k.size(1)) * team, [&](auto schedule) {
      constexpr int kHeads = decltype(schedule)::kUnits;
      if constexpr (decltype(schedule)::kWhole) {
        launch_groups(in_registers<Fused<T>, kHeads>, q, kHeads, fused);
      } else {
        launch_groups(interleaved ? through_memory<T, true> : through_memory<T, false>, q, kHeads, fused);
      }
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope_write_kv, rope_write_kv);

}  // namespace truewarp::kv_cache
