// Describes a call to the Hopper kernels and launches them. launch.py has made room for them to work in.
#include "../../softmax_attention/hopper/describe.cuh"
#include "kernel.cuh"

namespace truewarp::hopper::latent {
namespace {

int64_t stride_of(Tensor tensor, int dimension) {
  return tensor.size(dimension) > 1 ? tensor.stride(dimension) : 0;
}

Cache cache_of(Tensor values, const MaybeTensor& scales, int block) {
  const int bytes = values.dtype().bits / 8;
  Cache cache = {static_cast<const char*>(values.data_ptr()), stride_of(values, 0) * bytes,
                 stride_of(values, 1) * bytes, values.stride(2) * bytes};
  cache.unit_shift = __builtin_ctzll(cache.page_bytes | cache.slot_bytes | kHalfWidth * bytes);
  cache.aligned = values.stride(2) == 1 && 1 << cache.unit_shift >= kVectorBytes &&
                  reinterpret_cast<uintptr_t>(cache.data) % kVectorBytes == 0;
  if (!scales.has_value()) return cache;
  cache.format = values.dtype().code == kDLInt ? Format::kInt8 : Format::kFp8;
  cache.scales = data_of<float>(scales);
  cache.scale_page_stride = scales.value().stride(0);
  cache.scale_slot_stride = scales.value().stride(1);
  cache.scale_block_stride = scales.value().stride(2);
  cache.block_shift = __builtin_ctz(power_of_two_for(block / kSlabChannels, INT32_MAX));
  return cache;
}

// A box is a warp's keys, laid out as in a tile. A map's last dimension runs over all the places where a box
// may start, so that one coordinate names a page, a slot and a channel.
void map_cache(Problem& problem, Tensor values) {
  Cache& cache = problem.cache;
  if (!cache.aligned || values.size(1) % kWarpRows != 0) return;
  const int bytes = cache.channel_bytes;
  const int64_t last = problem.last_page * cache.page_bytes +
                       (values.size(1) - kWarpRows) * cache.slot_bytes + kLatentWidth * bytes;
  // A map takes codes as words of four, and leaves them unswizzled.
  const uint32_t slab_size = bytes == 1 ? kSlabChannels / 4 : kSlabChannels;
  const auto swizzle = bytes == 1 ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B;
  const auto extents = [&](uint32_t slabs) {
    return std::array<Extent, 5>{{{slab_size, 1, slab_size},
                                  {8, values.stride(1), 8},
                                  {slabs, kSlabChannels, slabs},
                                  {kWarpRows / 8, 8 * values.stride(1), kWarpRows / 8},
                                  {(last >> cache.unit_shift) + 1, (1 << cache.unit_shift) / bytes, 1}}};
  };
  if (!can_map(values, extents(kHalfSlabs))) return;
  problem.half_map = tensor_map(values, extents(kHalfSlabs), swizzle);
  problem.rotary_map = tensor_map(values, extents(1), swizzle);
  cache.mapped = true;
}

void latent_attention(Tensor q, Tensor cache, MaybeTensor scales, int block, Tensor cu_seqlens_q,
                      Tensor kv_lengths, Tensor page_table, bool causal, double scale, Tensor parked,
                      MaybeTensor partials, MaybeTensor parts_used, MaybeTensor ticket, Tensor out,
                      MaybeTensor lse) {
  Problem problem = {};
  problem.cache = cache_of(cache, scales, block);
  problem.q = RowArray<uint16_t, 2>(q);
  problem.out = RowArray<uint16_t, 2>(out);
  problem.query_offsets = indices_of(cu_seqlens_q);
  problem.key_counts = indices_of(kv_lengths);
  problem.page_table = indices_of(page_table);
  problem.requests = kv_lengths.size(0);
  problem.tokens = q.size(0);
  problem.heads = q.size(1);
  problem.key_capacity = cache.size(1) * page_table.size(1);
  problem.last_page = cache.size(0) - 1;
  problem.by_heads = Divisor(problem.heads);
  problem.by_page_size = Divisor(cache.size(1));
  map_cache(problem, cache);
  problem.causal = causal;
  problem.scale = scale;
  problem.lse = data_of<float>(lse);
  problem.parked = static_cast<float4*>(parked.data_ptr());
  problem.parts = partials.has_value() ? partials.value().size(0) : 1;
  problem.partials = data_of<float>(partials);
  problem.parts_used = data_of<int>(parts_used);
  problem.ticket = data_of<uint32_t>(ticket);
  problem.is_light = 4 * parked.size(0) <= 3 * multiprocessors(q);

  if (problem.ticket) launch(clear<uint32_t>, q, 1, 1, problem.ticket);
  const auto run = q.dtype().code == kDLBfloat ? launch_attention<__nv_bfloat16> : launch_attention<__half>;
  run(q, problem, parked.size(0));
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_latent_attention, latent_attention);

}  // namespace truewarp::hopper::latent
