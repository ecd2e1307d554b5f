#include "truewarp/cuda/teams.cuh"

namespace truewarp {
namespace {

template <typename T>
struct CopyTableRow {
  RowArray<T, 1> table;
  uint64_t vocabulary;
  Indices tokens;
  Rows<T> out;

  template <int kPacks, bool kWhole>
  __device__ void operator()(uint32_t row, Share<kPacks, kWhole> share) const {
    const StoredIndex stored(tokens, row);
    const Row<T> target = out[row];
    stored.prefetch();
    scheduling_fence();
    await_inputs();
    const uint64_t token = stored.load().value();
    share.store(target, token < vocabulary ? share.load(table.row(token)) : Packs<T, kPacks>{});
  }
};

void embedding(Tensor tokens, Tensor weight, Tensor out) {
  switch_float(weight, [&](auto element) {
    using T = decltype(element);
    const CopyTableRow<T> work{RowArray<T, 1>(weight), static_cast<uint64_t>(weight.size(0)), Indices(tokens),
                               Rows<T>(out)};
    launch_each_share<2>(out, work.out.count(), work.out.width(), in_whole_packs(work.table, work.out), work);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(embedding, embedding);

}  // namespace truewarp
