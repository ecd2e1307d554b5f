#include "slots.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

// A row is one head of one token.
template <typename T>
struct WriteHead {
  Divisor heads;
  Slots cache_slots;
  Indices slots;
  RowArray<T, 2> k, v;
  RowArray<T, 3> k_cache, v_cache;

  template <int kPacks, bool kWhole>
  __device__ void operator()(uint32_t row, Share<kPacks, kWhole> share) const {
    const uint32_t token = row / heads, head = row % heads;
    const Row<T> key = k.row(token, head), value = v.row(token, head);
    const StoredIndex stored_slot(slots, token);
    stored_slot.prefetch();
    share.locate(key);
    share.locate(value);

    scheduling_fence();
    await_inputs();
    const LoadedIndex slot = stored_slot.load();
    const Packs<T, kPacks> keys = share.load(key), values = share.load(value);
    scheduling_fence();
    const Place place = cache_slots.find(slot.value());
    share.store(k_cache.row(place.page, place.row, head), keys, place.exists);
    share.store(v_cache.row(place.page, place.row, head), values, place.exists);
  }
};

void write_kv(Tensor k, Tensor v, Tensor slots, Tensor k_cache, Tensor v_cache) {
  switch_float(k, [&](auto element) {
    using T = decltype(element);
    const WriteHead<T> work{Divisor(k.size(1)),     Slots(k_cache),    Indices(slots),
                            RowArray<T, 2>(k),      RowArray<T, 2>(v), RowArray<T, 3>(k_cache),
                            RowArray<T, 3>(v_cache)};
    const bool whole = in_whole_packs(work.k, work.v, work.k_cache, work.v_cache);
    launch_each_share<1>(k, k.size(0) * k.size(1), k.size(2), whole, work);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(write_kv, write_kv);

}  // namespace truewarp
