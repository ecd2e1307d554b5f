// The teams and the arithmetic are those of `rms_norm` and `gated_activation`, and so are the bits.
#include "../activation/gate.cuh"
#include "squares.cuh"

namespace truewarp {
namespace {

template <typename T>
struct Job {
  Teams teams;
  Norm norm;
  Divisor weight_rows;
  RowArray<T, 1> weight;
  Rows<T> x, gate, out;
};

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxThreads) normalize_and_gate(const __grid_constant__ Job<T> job) {
  using Own = Share<kHeldPacks, kWhole>;
  admit_next_kernel();
  // A team without a row goes along for the barriers, with a share that lies past the end.
  const uint32_t team = job.teams.index(), row = job.teams.has(team) ? team : 0;
  const typename Own::Column column = job.teams.has(team) ? job.teams.member() * kPackSize : job.x.width();
  const Own share{column, job.teams.size() * kPackSize};
  Row<T> x = job.x[row], gate = job.gate[row], weight = job.weight.row(row % job.weight_rows),
         out = job.out[row];
  gate.width = weight.width = out.width = x.width;
  share.prefetch(weight, team == 0);
  share.locate(x);
  share.locate(gate);
  await_inputs();
  const HeldPacks<T> held = share.load(x), gates = share.load(gate), weights = share.load(weight);
  scheduling_fence();

  const float scale = job.norm.scale(team_reduce(own_squares(share, held, x), Sum{}, job.teams.size()));
  const auto finish = [&](Own part, const HeldPacks<T>& packs, const HeldPacks<T>& factors,
                          HeldPacks<T> gated) {
    const HeldPacks<T> normed = job.norm.scaled(packs, scale, factors);
#pragma unroll
    for (int i = 0; i < kHeldPacks; ++i) gated[i] = gate_pack<Kind::kSilu>(gated[i], normed[i], INFINITY);
    part.store(out, gated);
  };
  finish(share, held, weights, gates);
#pragma unroll 1
  for (Own rest = share.next(); !kWhole && rest.column < x.width; rest = rest.next())
    finish(rest, rest.load(x), rest.load(weight), rest.load(gate));
}

void gated_rms_norm(Tensor x, Tensor gate, Tensor weight, double eps, Tensor out) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Rows<T> rows(x);
    const Job<T> job{Teams(rows.count(), norm_team_size(rows.width())),
                     Norm(rows.width(), eps, 0.0),
                     Divisor(weight.ndim() == 2 ? weight.size(0) : 1),
                     RowArray<T, 1>(weight),
                     rows,
                     Rows<T>(gate),
                     Rows<T>(out)};
    const bool whole = in_whole_packs(rows, job.gate, job.weight, job.out) && Norm::is_held(rows.width());
    const int threads = job.teams.block_threads();
    launch(whole ? normalize_and_gate<T, true> : normalize_and_gate<T, false>, x, job.teams.blocks(threads),
           threads, job);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gated_rms_norm, gated_rms_norm);

}  // namespace truewarp
