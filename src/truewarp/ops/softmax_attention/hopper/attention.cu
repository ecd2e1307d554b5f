// Attention on Hopper, with a causal mask or none.
#include "describe.cuh"
#include "kernel.cuh"

namespace truewarp::hopper {
namespace {

void attention(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor key_extents, MaybeTensor page_table,
               bool causal, double scale, bool wide, int64_t lead_keys, MaybeTensor partials,
               MaybeTensor parts_used, MaybeTensor ticket, Tensor out, MaybeTensor lse) {
  const Problem problem = describe(q, k, v, cu_seqlens_q, key_extents, page_table, causal, scale, wide,
                                   lead_keys, partials, parts_used, ticket, out, lse);
  run_attention(q, problem, [&](auto element) { launch_attention<decltype(element)>(q, problem, wide); });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(hopper_attention, attention);

}  // namespace truewarp::hopper
