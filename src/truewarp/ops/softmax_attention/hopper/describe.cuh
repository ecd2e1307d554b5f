// Describes a call to the Hopper kernels. schedule.py has decided how to spread it.
#pragma once

#include <numeric>

#include "join.cuh"

namespace truewarp::hopper {

inline Heads heads_of(Tensor tensor) {
  const auto stride = [&](int i) { return -i <= tensor.ndim() && tensor.size(i) > 1 ? tensor.stride(i) : 0; };
  Heads heads = {static_cast<uint16_t*>(tensor.data_ptr()), stride(-4), stride(-3), stride(-2), stride(-1)};
  heads.unit_shift = __builtin_ctzll(heads.page_stride | heads.slot_stride | heads.head_stride | 1 << 16);
  heads.aligned = heads.channel_stride == 1 && 1 << heads.unit_shift >= kPackSize &&
                  reinterpret_cast<uintptr_t>(heads.data) % kVectorBytes == 0;
  return heads;
}

inline IndexArray indices_of(Tensor tensor) {
  const int bytes = tensor.dtype().bits / 8;
  return {static_cast<const char*>(tensor.data_ptr()), tensor.stride(0) * bytes, tensor.stride(-1) * bytes,
          bytes == 8};
}

template <typename T>
T* data_of(const MaybeTensor& tensor) {
  return tensor.has_value() ? static_cast<T*>(tensor.value().data_ptr()) : nullptr;
}

// A box is whole bands of one page, laid out as in a tile. The map's last dimension runs over all the
// places where a row may start, so that one coordinate names a page, a slot and a head.
inline void map_cache(Problem& problem, Tensor k, Tensor v) {
  const uint32_t box_keys = std::gcd(problem.page_size, kTileKeys),
                 slabs = ceil_div(problem.dim, kSlabChannels);
  const auto extents = [&](const Heads& heads) {
    const int64_t last = heads.offset(problem.last_page, k.size(-3) - 1, problem.kv_heads - 1);
    return std::array<Extent, 5>{{{problem.dim / slabs, heads.channel_stride, kSlabChannels},
                                  {8, heads.slot_stride, 8},
                                  {slabs, kSlabChannels, slabs},
                                  {box_keys / 8, 8 * heads.slot_stride, box_keys / 8},
                                  {(last >> heads.unit_shift) + 1, 1 << heads.unit_shift, 1}}};
  };
  // The copy engine pads a single slab with zeros, but cannot pad only the second of two.
  const bool fits =
      box_keys >= 8 && problem.key_capacity >= kTileKeys && (slabs == 1 || problem.dim % kSlabChannels == 0);
  const auto of_keys = extents(problem.cache[kKeys]), of_values = extents(problem.cache[kValues]);
  if (!fits || !can_map(k, of_keys) || !can_map(v, of_values)) return;
  problem.maps[kKeys] = tensor_map(k, of_keys);
  problem.maps[kValues] = tensor_map(v, of_values);
  problem.box_keys = box_keys;
}

template <typename Counter>
__global__ void clear(Counter* ticket) {
  admit_next_kernel();
  await_inputs();
  *ticket = 0;
}

inline Problem describe(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor key_extents,
                        MaybeTensor page_table, bool causal, double scale, bool /*wide*/, int64_t lead_keys,
                        MaybeTensor partials, MaybeTensor parts_used, MaybeTensor ticket, Tensor out,
                        MaybeTensor lse) {
  Problem problem = {};
  problem.q = heads_of(q);
  problem.cache[kKeys] = heads_of(k);
  problem.cache[kValues] = heads_of(v);
  problem.out = heads_of(out);
  problem.query_offsets = indices_of(cu_seqlens_q);
  problem.key_extents = indices_of(key_extents);
  problem.requests = cu_seqlens_q.size(0) - 1;
  problem.tokens = q.size(0);
  problem.kv_heads = k.size(-2);
  problem.group = q.size(1) / problem.kv_heads;
  problem.dim = q.size(2);
  problem.key_capacity = k.size(0);
  if (page_table.has_value()) {
    problem.page_table = indices_of(page_table.value());
    problem.page_size = k.size(1);
    problem.last_page = k.size(0) - 1;
    problem.key_capacity = problem.page_size * page_table.value().size(1);
  }
  problem.by_group = Divisor(problem.group);
  problem.by_page_size = Divisor(problem.page_size);
  if (k.dtype() == q.dtype()) map_cache(problem, k, v);
  problem.causal = causal;
  problem.scale = scale;
  problem.lse = data_of<float>(lse);
  problem.parts = partials.has_value() ? partials.value().size(0) : 1;
  problem.record = partials.has_value() ? partials.value().size(-1) : 0;
  problem.lead_tiles = std::max<int64_t>(lead_keys / kTileKeys, 1);
  problem.partials = data_of<float>(partials);
  problem.parts_used = data_of<int>(parts_used);
  problem.ticket = data_of<uint32_t>(ticket);
  return problem;
}

inline void add_masks(Problem& problem, int64_t window, double cap_scale, const MaybeTensor& sinks,
                      const MaybeTensor& key_ranges, const MaybeTensor& parents) {
  const auto optional = [](const MaybeTensor& x) {
    return x.has_value() ? indices_of(x.value()) : IndexArray{};
  };
  problem.masks = {static_cast<int>(window), static_cast<float>(cap_scale), data_of<const float>(sinks),
                   optional(key_ranges), optional(parents)};
}

// `attend(element)` launches the main kernel for that type of element. This adds what comes before and after.
template <typename Attend>
void run_attention(Tensor q, const Problem& problem, const Attend& attend) {
  const auto run = [&](auto element) {
    if (problem.ticket) launch(clear<uint32_t>, q, 1, 1, problem.ticket);
    attend(element);
    if (problem.partials) launch_join<decltype(element)>(q, problem);
  };
  q.dtype().code == kDLBfloat ? run(__nv_bfloat16{}) : run(__half{});
}

}  // namespace truewarp::hopper
