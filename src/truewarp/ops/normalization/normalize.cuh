// A team of threads normalises one row, for every operator that does so. The team's size follows from the
// width alone: member m adds up the sums of squares of packs m, m + size, ... in order, and a butterfly joins
// the members.
#pragma once

#include "truewarp/cuda/reduce.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp {

// Packs that a thread keeps in registers between the two passes. Wider rows are read twice.
constexpr int kHeldPacks = 2;

template <typename T>
using HeldPacks = Packs<T, kHeldPacks>;

inline int norm_team_size(int64_t width) {
  return power_of_two_for(ceil_div(width, kHeldPacks * kPackSize), kMaxThreads);
}

template <typename T>
__device__ __forceinline__ float sum_of_squares(const Pack<T>& pack) {
  const Floats values = widen(pack);
  float sum = 0.0f;
#pragma unroll
  for (float value : values.values) sum = fmaf(value, value, sum);
  return sum;
}

class Norm {
 public:
  Norm(int64_t width, double eps, double weight_offset)
      : inverse_width_(1.0 / std::max<int64_t>(width, 1)), eps_(eps), weight_offset_(weight_offset) {}

  __device__ float scale(float squares) const { return rsqrtf(fmaf(squares, inverse_width_, eps_)); }
  __device__ float mean(float sum) const { return sum * inverse_width_; }
  __device__ float factor(float weight) const { return weight + weight_offset_; }

  template <typename T>
  __device__ HeldPacks<T> scaled(HeldPacks<T> packs, float scale, const HeldPacks<T>& weights) const {
#pragma unroll
    for (int pack = 0; pack < kHeldPacks; ++pack) {
      Floats values = widen(packs[pack]);
      const Floats factors = widen(weights[pack]);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) values[i] = values[i] * scale * factor(factors[i]);
      packs[pack] = round_to<T>(values);
    }
    return packs;
  }

  // Normalises a row into `out`. `first_pass(share)` gives a share of the row, which is afterwards found in
  // `x`. Every thread of the block must take part: a team without a row passes a share that lies past the
  // end. A whole share is only for a row that `is_held`.
  template <bool kWhole, typename T, typename FirstPass>
  __device__ void normalize(Share<kHeldPacks, kWhole> share, FirstPass first_pass, const Row<T>& x,
                            const Row<T>& weight, const Row<T>& out) const {
    float squares = 0.0f;
    const auto add_squares = [&](Share<kHeldPacks, kWhole> part, const HeldPacks<T>& packs) {
#pragma unroll
      for (int i = 0; i < kHeldPacks; ++i) squares += part.is_inside(x, i) ? sum_of_squares(packs[i]) : 0.0f;
    };
    const HeldPacks<T> weights = share.load(weight), held = first_pass(share);
    add_squares(share, held);
#pragma unroll 1
    for (auto rest = share.next(); !kWhole && rest.column < x.width; rest = rest.next())
      add_squares(rest, first_pass(rest));

    const float row_scale = scale(team_reduce(squares, Sum{}, share.stride / kPackSize));
    share.store(out, scaled(held, row_scale, weights));
#pragma unroll 1
    for (auto rest = share.next(); !kWhole && rest.column < x.width; rest = rest.next())
      rest.store(out, scaled(rest.load(x), row_scale, rest.load(weight)));
  }

  static bool is_held(int64_t width) { return width <= kMaxThreads * kHeldPacks * kPackSize; }

 private:
  float inverse_width_, eps_, weight_offset_;
};

}  // namespace truewarp
