// `write_kv` and `rope_write_kv` for quantised caches.
#include "../fused.cuh"
#include "code_writer.cuh"

namespace truewarp::kv_cache {
namespace {

template <typename T>
struct Write {
  Teams teams;
  Divisor heads;
  Slots cache_slots;
  Indices slots;
  RowArray<T, 2> inputs[2];
  CodeWriter<T> caches[2];
};

// A team takes one head of one token. The grid's first row takes the keys, and its second the values.
template <typename T>
__global__ void __launch_bounds__(kTeamBlockThreads) write_heads(const __grid_constant__ Write<T> write) {
  admit_next_kernel();
  const Teams& teams = write.teams;
  const bool exists = teams.has(teams.index());
  const uint32_t row = exists ? teams.index() : 0, token = row / write.heads, head = row % write.heads;
  const Share<kHeldPacks, false> share{teams.member() * kPackSize, teams.size() * kPackSize};
  await_inputs();
  const HeldPacks<T> packs = share.load(write.inputs[blockIdx.y].row(token, head));
  const Place place = write.cache_slots.find(exists ? write.slots[token] : -1);
  write.caches[blockIdx.y].write(teams, place, head, packs);
}

void write_kv(Tensor k, Tensor v, Tensor slots, Tensor k_codes, Tensor k_scales, MaybeTensor k_zeros,
              Tensor v_codes, Tensor v_scales, MaybeTensor v_zeros) {
  const Teams teams(k.size(0) * k.size(1), std::max(norm_team_size(k.size(2)), kShuffledPacks));
  switch_float(k, [&](auto element) {
    using T = decltype(element);
    const Write<T> write{teams,
                         Divisor(k.size(1)),
                         Slots(k_codes),
                         Indices(slots),
                         {RowArray<T, 2>(k), RowArray<T, 2>(v)},
                         {{k_codes, k_scales, k_zeros}, {v_codes, v_scales, v_zeros}}};
    launch(write_heads<T>, k, dim3(teams.blocks(kTeamBlockThreads), 2), kTeamBlockThreads, write);
  });
}

template <typename T>
struct FusedCodes : Fused<T> {
  CodeWriter<T> caches[2];

  // A warp may hold heads of several parts, so those of q go through the writer too, without a place.
  __device__ void store(int part, Place place, uint32_t head, const HeldPacks<T>& packs) const {
    if (part == 0) Fused<T>::store(part, place, head, packs);
    if (warp_reduce(part, Sum{}) == 0) return;
    caches[part / 2].write(this->teams, {place.exists && part > 0, place.page, place.row}, head, packs);
  }
};

// Returns false for heads that do not fit in registers.
bool rope_write_kv(Tensor q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor slots,
                   MaybeTensor q_weight, MaybeTensor k_weight, double eps, bool interleaved, Tensor q_out,
                   Tensor k_codes, Tensor k_scales, MaybeTensor k_zeros, Tensor v_codes, Tensor v_scales,
                   MaybeTensor v_zeros) {
  const int64_t dim = q.size(2), team = norm_team_size(dim);
  bool fits = !interleaved && !has_weights_per_head(q_weight, k_weight) && team >= kShuffledPacks;
  switch_float(q, [&](auto element) {
    using T = decltype(element);
    const FusedCodes<T> fused{{q_weight.has_value(),
                               Norm(dim, eps, 0.0),
                               Slots(k_codes),
                               AngleTable(cos_sin),
                               Indices(positions),
                               Indices(slots),
                               {{q, q_weight, q_out}, {k, k_weight, {}}, {v, {}, {}}}},
                              {{k_codes, k_scales, k_zeros}, {v_codes, v_scales, v_zeros}}};
    fits = fits && fused.fits_registers();
    if (fits) launch_groups(in_registers<FusedCodes<T>, 1>, q, 1, fused);
  });
  return fits;
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(write_quantized_kv, write_kv);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope_write_quantized_kv, rope_write_kv);

}  // namespace truewarp::kv_cache
