// Describes a call on a quantised cache to its kernel.
#include "../describe.cuh"
#include "coded_kernel.cuh"

namespace truewarp::hopper {
namespace {

RowBytes row_bytes_of(Tensor tensor) {
  const auto stride = [&](int i) {
    return tensor.size(i) > 1 ? tensor.stride(i) * tensor.dtype().bits / 8 : 0;
  };
  const int64_t bytes = tensor.dtype().bits / 8,
                starts = reinterpret_cast<intptr_t>(tensor.data_ptr()) | stride(0) | stride(2);
  return {static_cast<const uint8_t*>(tensor.data_ptr()), stride(0), stride(1), stride(2),
          stride(1) == bytes && starts % (4 * bytes) == 0};
}

CodedCache coded_cache(Tensor codes, Tensor scales, const MaybeTensor& zeros) {
  const RowBytes rows = row_bytes_of(codes);
  const int64_t strides = rows.page_stride | rows.slot_stride | rows.head_stride;
  const bool aligned = codes.stride(3) == 1 &&
                       (reinterpret_cast<uintptr_t>(rows.data) | strides | codes.size(3)) % kVectorBytes == 0;
  return {rows,
          row_bytes_of(scales),
          zeros.has_value() ? row_bytes_of(zeros.value()) : RowBytes{},
          codes.stride(3),
          aligned,
          __builtin_ctzll(strides | 1 << 16)};
}

// As `map_cache` does, for boxes of 8 or 16 keys. Maps count in pairs of bytes.
void map_codes(CodedProblem& problem, Tensor k) {
  const uint32_t box_keys = std::gcd(problem.page_size, kMostBoxKeys);
  const uint32_t width = (problem.dim <= 64 ? 64 : 128) / (problem.coding == Coding::kUint4 ? 2 : 1);
  const auto swizzle = width == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : width == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                     : CU_TENSOR_MAP_SWIZZLE_32B;
  if (box_keys < 8 || problem.key_capacity < kTileKeys) return;
  for (Operand operand : {kKeys, kValues}) {
    const CodedCache& cache = problem.caches[operand];
    const int64_t last = cache.codes.offset(problem.last_page, problem.page_size - 1, problem.kv_heads - 1);
    const std::array<Extent, 5> extents = {
        {{problem.row_bytes / 2, 1, width / 2},
         {box_keys, cache.codes.slot_stride / 2, box_keys},
         {1, 0, 1},
         {1, 0, 1},
         {(last >> cache.unit_shift) + 1, (1 << cache.unit_shift) / 2, 1}}};
    const DLTensor pairs = {const_cast<uint8_t*>(cache.codes.data), k.device(), 0, {kDLUInt, 16, 1}};
    if (!cache.aligned || !can_map(Tensor(&pairs), extents)) return;
    problem.maps[operand] = tensor_map(Tensor(&pairs), extents, swizzle);
  }
  problem.box_keys = box_keys;
}

void attention(Tensor k_scales, MaybeTensor k_zeros, Tensor v_scales, MaybeTensor v_zeros, Tensor q, Tensor k,
               Tensor v, Tensor cu_seqlens_q, Tensor kv_lengths, Tensor page_table, bool causal, double scale,
               bool wide, int64_t lead_keys, MaybeTensor partials, MaybeTensor parts_used, MaybeTensor ticket,
               Tensor out, MaybeTensor lse, int64_t window, double cap_scale, MaybeTensor sinks,
               MaybeTensor key_ranges, MaybeTensor parents) {
  const Coding coding = k_zeros.has_value()        ? Coding::kUint4
                        : k.dtype().code == kDLInt ? Coding::kInt8
                                                   : Coding::kFp8;
  CodedProblem problem = {describe(q, k, v, cu_seqlens_q, kv_lengths, page_table, causal, scale, wide,
                                   lead_keys, partials, parts_used, ticket, out, lse),
                          {coded_cache(k, k_scales, k_zeros), coded_cache(v, v_scales, v_zeros)},
                          coding,
                          static_cast<int>(k.size(3))};
  map_codes(problem, k);
  add_masks(problem, window, cap_scale, sinks, key_ranges, parents);
  run_attention(q, problem, [&](auto element) { launch_coded<decltype(element)>(q, problem, wide); });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_quantized_attention, attention);

}  // namespace truewarp::hopper
