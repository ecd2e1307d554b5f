#include "rotate.cuh"

namespace truewarp {
namespace {

template <typename T>
struct Heads {
  RowArray<T, 2> in, out;
  uint32_t count;

  Heads(Tensor input, Tensor output) : in(input), out(output), count(input.size(1)) {}
};

// A row is a group of heads. A token's groups are those of q and then those of k.
template <typename T, bool kInterleaved, int kHeads, bool kBackward>
struct Rotate {
  uint32_t q_groups;
  Divisor groups;
  AngleTable table;
  Indices positions;
  Heads<T> tensors[2];

  template <bool kWhole>
  __device__ void operator()(uint32_t row, Share<1, kWhole> columns) const {
    const uint32_t token = row / groups, group = row % groups;
    const Heads<T>& heads = tensors[group < q_groups ? 0 : 1];
    const PairShare<kInterleaved, kWhole> share{columns, table.pairs()};
    const StoredIndex stored_position(positions, token);
    stored_position.prefetch();
    Row<T> in[kHeads], out[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) {
      const uint32_t head =
          head_in_group<kHeads>(group < q_groups ? group : group - q_groups, i, heads.count);
      in[i] = heads.in.row(token, head);
      out[i] = heads.out.row(token, head);
      share.locate(in[i]);
    }

    scheduling_fence();
    await_inputs();
    const LoadedIndex position = stored_position.load();
    Packs<T, 2> packs[kHeads];
#pragma unroll
    for (int i = 0; i < kHeads; ++i) packs[i] = share.load(in[i]);
    scheduling_fence();
    Angles angles = table.at(position.value(), columns);
    if constexpr (kBackward) {
#pragma unroll
      for (float& sin : angles.sin.values) sin = -sin;
    }
#pragma unroll
    for (int i = 0; i < kHeads; ++i) share.store(out[i], rotated<kInterleaved>(packs[i], angles));
#pragma unroll
    for (int i = 0; i < kHeads; ++i) share.copy_rest(in[i], out[i]);
  }
};

// Going backward, `q` and `k` are the upstream gradients, and turn the other way.
template <bool kBackward>
void rope(Tensor q, Tensor k, Tensor positions, Tensor cos_sin, bool interleaved, Tensor q_out,
          Tensor k_out) {
  const AngleTable table(cos_sin);
  const int64_t width = std::max(table.pairs(), q.size(2) - 2 * table.pairs());
  switch_float(q, [&](auto element) {
    using T = decltype(element);
    const Heads<T> queries(q, q_out), keys(k, k_out);
    const bool whole = table.is_whole() && in_whole_packs(queries.in, queries.out, keys.in, keys.out);
    const int64_t units = q.size(0) * (q.size(1) + k.size(1)) * ceil_div(width, kPackSize);
    switch_schedule<kBulkHeads>(whole, units, [&](auto schedule) {
      using Chosen = decltype(schedule);
      const uint32_t q_groups = ceil_div(q.size(1), Chosen::kUnits);
      const uint32_t groups = q_groups + ceil_div(k.size(1), Chosen::kUnits);
      switch_flag(interleaved, [&](auto flag) {
        const Rotate<T, decltype(flag)::value, Chosen::kUnits, kBackward> work{
            q_groups, Divisor(groups), table, Indices(positions), {queries, keys}};
        launch_shares<1, Chosen::kWhole>(q, q.size(0) * groups, width, work);
      });
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope, rope<false>);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(rope_backward, rope<true>);

}  // namespace truewarp
