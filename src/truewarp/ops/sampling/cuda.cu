// A block takes a row: it finds the best token, then the cut of each filter, then the winner of the draw.
#include "select.cuh"
#include "truewarp/cuda/launch.cuh"

namespace truewarp {
namespace {

// Gumbel noise from 32 bits is at most 33 ln 2.
constexpr float kMaxNoise = 23.0f;

template <typename T>
struct Arguments {
  Rows<T> logits;
  Settings settings;
  Elements<int64_t> out;
  Rows<float> probs;
};

// The tokens that pass every filter.
template <typename T>
struct Kept {
  const Candidates<T>& candidates;
  uint64_t cut;
  float min_p;

  // -inf for a token that does not pass.
  __device__ float score(float logit, uint32_t id) const {
    const float score = candidates.score(logit);
    const bool above_cut = cut == kLowestKey ? score > -INFINITY : candidates.key(logit, id) >= cut;
    return above_cut && (min_p == 0 || expf(score) >= min_p) ? score : -INFINITY;
  }
};

template <typename T>
__device__ uint64_t best_rank(const Row<T>& logits) {
  float best = -INFINITY;
  uint32_t best_id = 0;
  for_each_pack(logits, [&](int first, const Floats& values) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      if (values[i] > best) best = values[i], best_id = first + i;
    }
  });
  return team_reduce(rank_of(best, best_id), Max{}, kSamplerThreads);
}

// Noise costs more than everything else here, so a token is dropped as soon as it cannot beat `bar`, the best
// that its warp has drawn. That saves work and cannot change the winner.
template <typename T>
__device__ uint32_t draw(const Kept<T>& kept, uint64_t seed, uint64_t position) {
  float best = -INFINITY, bar = -INFINITY;
  uint32_t best_id = 0;
  for_each_pack(kept.candidates.logits, [&](int first, const Floats& logits) {
#pragma unroll
    for (int block = 0; block < kPackSize; block += 4) {
      float scores[4], top = -INFINITY;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        top = fmaxf(top, scores[i] = kept.score(logits[block + i], first + block + i));
      if (!(top + kMaxNoise > bar)) continue;
      const RandomBlock random = random_block(seed, position, (first + block) / 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The noise is at most -ln(uniform), which the count of leading zero bits bounds.
        if (!(scores[i] + 0.7f * (__clz(random.words[i]) + 1) > bar)) continue;
        const float drawn = scores[i] + gumbel(random.words[i]);
        if (drawn > best) best = drawn, best_id = first + block + i;
      }
    }
    bar = warp_reduce(best, Max{});
  });
  return id_of(team_reduce(rank_of(best + 0.0f, best_id), Max{}, kSamplerThreads));
}

template <typename T>
__device__ void write_probs(const Kept<T>& kept, const Row<float>& probs) {
  uint64_t mass = 0;
  for_each_pack(kept.candidates.logits, [&](int first, const Floats& logits) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i)
      mass += static_cast<uint64_t>(expf(kept.score(logits[i], first + i)) * kUnitMass);
  });
  const float total = Max{}(team_reduce(mass, Sum{}, kSamplerThreads), uint64_t{1}) / kUnitMass;
  for_each_pack(kept.candidates.logits, [&](int first, Floats values) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[i] = expf(kept.score(values[i], first + i)) / total;
    store(probs, first, round_to<float>(values));
  });
}

template <typename T>
__global__ void __launch_bounds__(kSamplerThreads)
    sample_row(const __grid_constant__ Arguments<T> arguments) {
  admit_next_kernel();
  await_inputs();
  __shared__ typename Selector<T>::Shared shared;
  const int64_t row = blockIdx.x;
  const Row<T> logits = arguments.logits[row];
  const Filters filters = arguments.settings.filters(row, logits.width);
  const uint64_t best = best_rank(logits);
  const bool has_candidate = value_of(best) > -INFINITY;
  const Candidates<T> candidates{logits, has_candidate ? value_of(best) : 0.0f, filters.temperature};

  Kept<T> kept{candidates, kLowestKey, 0.0f};
  int64_t token = -1;
  if (has_candidate && filters.best_only) {
    token = id_of(best);
    kept.cut = candidates.key(candidates.best, token);
  } else if (has_candidate) {
    Selector<T> selector(candidates, shared);
    if (filters.top_k > 0) kept.cut = selector.find_cut(kept.cut, filters.top_k, 1.0f);
    if (filters.top_p < 1) kept.cut = selector.find_cut(kept.cut, 0, filters.top_p);
    kept.min_p = filters.min_p;
    token = draw(kept, arguments.settings.seeds[row], arguments.settings.positions[row]);
  }
  if (threadIdx.x == 0) arguments.out[row] = token;
  if (arguments.probs) write_probs(kept, arguments.probs[row]);
}

void sample(Tensor logits, NumberOrTensor seeds, NumberOrTensor positions, NumberOrTensor temperature,
            NumberOrTensor top_k, NumberOrTensor top_p, NumberOrTensor min_p, Tensor out, MaybeTensor probs) {
  const Settings settings{Indices(seeds), Indices(positions),   PerRow<float>(temperature),
                          Indices(top_k), PerRow<float>(top_p), PerRow<float>(min_p)};
  switch_float(logits, [&](auto element) {
    using T = decltype(element);
    const Arguments<T> arguments{Rows<T>(logits), settings, Elements<int64_t>(out), Rows<float>(probs)};
    launch(sample_row<T>, logits, arguments.logits.count(), kSamplerThreads, arguments);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(sample, sample);

}  // namespace truewarp
