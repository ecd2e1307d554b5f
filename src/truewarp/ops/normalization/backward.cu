// With n = x * scale and h = upstream * (weight + offset), a row's gradient is scale * (h - n * mean(h * n)),
// and the weight's is the sum of upstream * n over rows.
//
// One pass gives both. A team takes row after row, and keeps its part of the weight's gradient in registers.
// Each block then adds up its teams in a fixed tree, into one row of `partials`.
#include "normalize.cuh"

namespace truewarp {
namespace {

constexpr int kMinBlockThreads = 256;
// A larger block would leave a thread too few registers.
constexpr int kMaxBlockThreads = 512;

template <typename T>
struct Job {
  Norm norm;
  int team_size;
  // Each row of the weight is a head, which has `rows` rows of x and `parts` blocks.
  uint32_t heads, rows, parts;
  RowArray<T, 1> weight;
  Rows<T> x, upstream, added, out;
  Rows<float> partials;
};

// What a thread reads of one row.
template <typename T, bool kWhole>
struct Piece {
  Share<kHeldPacks, kWhole> share;
  HeldPacks<T> x, upstream, weight;

  __device__ void add_sums(const Norm& norm, const Row<T>& row, float& squares, float& products) const {
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack) {
      if (!share.is_inside(row, pack)) continue;
      const Floats values = widen(x[pack]), slopes = widen(upstream[pack]), weights = widen(weight[pack]);
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sum = fmaf(slopes[i] * norm.factor(weights[i]), values[i], sum);
      squares += sum_of_squares(x[pack]);
      products += sum;
    }
  }

  // Stores the row's gradient plus `added`, and adds to the weight's. `overlap` is mean(h * n).
  __device__ void finish(const Norm& norm, float scale, float overlap, const HeldPacks<T>& added,
                         const Row<T>& out, Floats (&weight_sums)[kHeldPacks]) const {
    HeldPacks<T> gradients = {};
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack) {
      if (!share.is_inside(out, pack)) continue;
      const Floats values = widen(x[pack]), slopes = widen(upstream[pack]), weights = widen(weight[pack]);
      Floats sums = widen(added[pack]);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        const float normed = values[i] * scale;
        sums[i] = fmaf(scale, fmaf(slopes[i], norm.factor(weights[i]), -(normed * overlap)), sums[i]);
        weight_sums[pack][i] = fmaf(slopes[i], normed, weight_sums[pack][i]);
      }
      gradients[pack] = round_to<T>(sums);
    }
    share.store(out, gradients);
  }
};

// Adds up the teams' sums for the pack at `column`. Every thread of the block must take part.
__device__ __forceinline__ void store_block_sum(Floats sum, int team_size, const Row<float>& partial,
                                                int64_t column) {
  __shared__ float of_thread[kPackSize][kMaxBlockThreads];
  const int thread = threadIdx.x;
  for (int half = blockDim.x / 2; half >= team_size; half /= 2) {
    if (thread >= half && thread < 2 * half) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) of_thread[i][thread] = sum[i];
    }
    __syncthreads();
    if (thread < half) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sum[i] += of_thread[i][thread + half];
    }
  }
  if (thread < team_size) store(partial, column, round_to<float>(sum));
  __syncthreads();  // The next call overwrites `of_thread`.
}

// A row that is too wide for registers has a block to itself. The rest of it is read twice, and the sums for
// that rest are kept in `partials`.
template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxBlockThreads) differentiate(const __grid_constant__ Job<T> job) {
  using Own = Share<kHeldPacks, kWhole>;
  admit_next_kernel();
  const uint32_t teams = blockDim.x / job.team_size, team = threadIdx.x / job.team_size;
  const uint32_t head = blockIdx.x % job.heads, start = blockIdx.x / job.heads * teams;
  const int column = threadIdx.x % job.team_size * kPackSize, stride = job.team_size * kPackSize;
  const Row<T> weight = job.weight.row(head);
  const Row<float> partial = job.partials[blockIdx.x];
  await_inputs();
  const HeldPacks<T> weights = Own{column, stride}.load(weight);
  Floats weight_sums[kHeldPacks] = {};

  for (uint32_t first = start; first < job.rows; first += job.parts * teams) {
    // A team without a row goes along for the barriers, with a share that lies past the end.
    const bool has_row = first + team < job.rows;
    const uint32_t row = (has_row ? first + team : first) * job.heads + head;
    const Own share{has_row ? column : static_cast<typename Own::Column>(weight.width), stride};
    const Row<T> x = job.x[row], upstream = job.upstream[row], out = job.out[row];
    const auto load_added = [&](Own part) { return job.added ? part.load(job.added[row]) : HeldPacks<T>{}; };
    const auto load_rest = [&](Own part) {
      return Piece<T, kWhole>{part, part.load(x), part.load(upstream), part.load(weight)};
    };
    const Piece<T, kWhole> held{share, share.load(x), share.load(upstream), weights};
    const HeldPacks<T> added = load_added(share);
    scheduling_fence();

    float squares = 0.0f, products = 0.0f;
    held.add_sums(job.norm, x, squares, products);
#pragma unroll 1
    for (Own rest = share.next(); !kWhole && rest.column < x.width; rest = rest.next())
      load_rest(rest).add_sums(job.norm, x, squares, products);
    const float scale = job.norm.scale(team_reduce(squares, Sum{}, job.team_size));
    const float overlap = job.norm.mean(team_reduce(products, Sum{}, job.team_size)) * scale;

    held.finish(job.norm, scale, overlap, added, out, weight_sums);
#pragma unroll 1
    for (Own rest = share.next(); !kWhole && rest.column < x.width; rest = rest.next()) {
      HeldPacks<float> kept = first == start ? HeldPacks<float>{} : rest.load(partial);
      Floats sums[kHeldPacks];
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack) sums[pack] = widen(kept[pack]);
      load_rest(rest).finish(job.norm, scale, overlap, load_added(rest), out, sums);
#pragma unroll
      for (int pack = 0; pack < kHeldPacks; ++pack) kept[pack] = round_to<float>(sums[pack]);
      rest.store(partial, kept);
    }
  }
#pragma unroll
  for (int pack = 0; pack < kHeldPacks; ++pack)
    store_block_sum(weight_sums[pack], job.team_size, partial, column + pack * stride);
}

// `out` gets the gradient of x, plus `added`. The weight's is the sum of `partials`, fp32 [parts, ...], over
// its first dimension. There may be no more parts than a head has rows.
void rms_norm_backward(Tensor x, Tensor weight, Tensor upstream, MaybeTensor added, double eps,
                       double weight_offset, Tensor out, Tensor partials) {
  const int64_t width = x.size(-1);
  const uint32_t heads = weight.ndim() == 2 ? weight.size(0) : 1, parts = partials.size(0);
  const int team_size = std::min(norm_team_size(width), kMaxBlockThreads);
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Rows<T> rows(x);
    const Job<T> job{Norm(width, eps, weight_offset),
                     team_size,
                     heads,
                     static_cast<uint32_t>(rows.count() / heads),
                     parts,
                     RowArray<T, 1>(weight),
                     rows,
                     Rows<T>(upstream),
                     Rows<T>(added),
                     Rows<T>(out),
                     Rows<float>(partials)};
    const bool whole = in_whole_packs(job.x, job.weight, job.upstream, job.out) &&
                       (!job.added || in_whole_packs(job.added)) &&
                       width <= team_size * kHeldPacks * kPackSize;
    launch(whole ? differentiate<T, true> : differentiate<T, false>, x, parts * heads,
           std::max(team_size, kMinBlockThreads), job);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm_backward, rms_norm_backward);

}  // namespace truewarp
