#include "../normalization/normalize.h"
#include "../rotary/rotate.h"
#include "truewarp/cpu/memory.h"
#include "truewarp/cpu/pages.h"
#include "truewarp/cpu/threads.h"

namespace truewarp {
namespace {

void write_kv(Tensor k, Tensor v, Tensor slots, Tensor k_cache, Tensor v_cache) {
  const int64_t heads = k.size(1), page_size = k_cache.size(1), capacity = k_cache.size(0) * page_size;
  const Indices slot_of(slots);
  switch_float(k, [&](auto element) {
    using T = decltype(element);
    const Rows<const T> keys(k), values(v);
    const Pages<T> key_pages(k_cache), value_pages(v_cache);
    parallel_for(k.size(0), 2 * heads * keys.width(), [&](int64_t token) {
      const int64_t slot = slot_of[token];
      if (slot < 0 || slot >= capacity) return;
      const int64_t page = slot / page_size, place = slot % page_size;
      for (int64_t head = 0; head < heads; ++head) {
        copy(keys[token * heads + head], key_pages.row(page, place, head));
        copy(values[token * heads + head], value_pages.row(page, place, head));
      }
    });
  });
}

// Normalises a token's heads into their places, if there are `weights`, and rotates them there. All norms
// come first, so that the processor can overlap the square root of one with the sum of the next.
template <typename T, typename Target>
void prepare_heads(const RowArray<const T, 2>& x, int64_t token, int64_t heads,
                   const RowArray<const T, 1>& weights, double eps, Row<const float> angles, bool interleaved,
                   Target target) {
  for (int64_t head = 0; weights && head < heads; ++head)
    normalize(x.row(token, head), weights.row(head), eps, 0.0f, target(head));
  for (int64_t head = 0; head < heads; ++head) {
    const Row<T> out = target(head);
    const Row<const T> normed = {out.data, out.width, out.step, out.aligned};
    rotate(weights ? normed : x.row(token, head), angles, interleaved, out);
  }
}

void rope_write_kv(Tensor q, Tensor k, Tensor v, Tensor positions, Tensor cos_sin, Tensor slots,
                   MaybeTensor q_weight, MaybeTensor k_weight, double eps, bool interleaved, Tensor q_out,
                   Tensor k_cache, Tensor v_cache) {
  const int64_t q_heads = q.size(1), kv_heads = k.size(1);
  const int64_t page_size = k_cache.size(1), capacity = k_cache.size(0) * page_size;
  const Indices position_of(positions), slot_of(slots);
  const Rows<const float> table(cos_sin);
  switch_float(q, [&](auto element) {
    using T = decltype(element);
    const RowArray<const T, 2> queries(q), keys(k), values(v);
    const RowArray<const T, 1> q_weights(q_weight), k_weights(k_weight);
    const RowArray<T, 2> outputs(q_out);
    const Pages<T> key_pages(k_cache), value_pages(v_cache);
    parallel_for(q.size(0), 4 * (q_heads + kv_heads) * queries.width(), [&](int64_t token) {
      const Row<const float> angles = angles_at(table, position_of[token]);
      prepare_heads(queries, token, q_heads, q_weights, eps, angles, interleaved,
                    [&](int64_t head) { return outputs.row(token, head); });
      const int64_t slot = slot_of[token];
      if (slot < 0 || slot >= capacity) return;
      const int64_t page = slot / page_size, place = slot % page_size;
      prepare_heads(keys, token, kv_heads, k_weights, eps, angles, interleaved,
                    [&](int64_t head) { return key_pages.row(page, place, head); });
      for (int64_t head = 0; head < kv_heads; ++head)
        copy(values.row(token, head), value_pages.row(page, place, head));
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(write_kv, write_kv);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope_write_kv, rope_write_kv);

}  // namespace truewarp
