// A block takes a row. Each segment of the vocabulary is summed by one warp against its own maximum, and
// the first warp then joins the segments in double. How many warps share the work changes no sum.
#include "truewarp/cuda/launch.cuh"
#include "truewarp/cuda/reduce.cuh"

namespace truewarp {
namespace {

constexpr int kLanePacks = 4;
constexpr int kSegmentSize = kWarpSize * kLanePacks * kPackSize;
constexpr double kLn2 = 0.6931471805599453;

// With z the scaled logits less their maximum, in bits: the sums of 2^z and of z * 2^z.
struct Segment {
  float max, mass, weighted;
};

template <typename T>
struct Arguments {
  Rows<T> logits;
  Indices tokens;
  PerRow<float> temperature;
  Elements<float> out, entropy;
};

template <bool kEntropy, typename T>
__device__ __forceinline__ Segment sum_segment(const Row<T>& logits, int64_t start, float bits_per_logit) {
  Pack<T> packs[kLanePacks];
#pragma unroll
  for (int p = 0; p < kLanePacks; ++p) {
    packs[p] = load(logits, start + (p * kWarpSize + threadIdx.x % kWarpSize) * kPackSize, -INFINITY);
  }
  Floats values[kLanePacks];
  float max = -INFINITY;
#pragma unroll
  for (int p = 0; p < kLanePacks; ++p) {
    values[p] = widen(packs[p]);
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) max = fmaxf(max, values[p][i]);
  }
  max = warp_reduce(max, Max{});

  const float base = max == -INFINITY ? 0.0f : max;
  float mass = 0.0f, weighted = 0.0f;
#pragma unroll
  for (int p = 0; p < kLanePacks; ++p) {
    // Short sums of their own keep a large term from swallowing a long run of small ones.
    float pack_mass = 0.0f;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      const float z = (values[p][i] - base) * bits_per_logit, term = exp2f(z);
      pack_mass += term;
      if (kEntropy && term != 0.0f) weighted = fmaf(z, term, weighted);
    }
    mass += pack_mass;
  }
  return {max, warp_reduce(mass, Sum{}), kEntropy ? warp_reduce(weighted, Sum{}) : 0.0f};
}

template <typename T, bool kEntropy>
__global__ void __launch_bounds__(kMaxThreads) row_logprob(const __grid_constant__ Arguments<T> arguments) {
  admit_next_kernel();
  await_inputs();
  extern __shared__ Segment segments[];
  const int64_t row = blockIdx.x;
  const Row<T> logits = arguments.logits[row];
  const int count = ceil_div(logits.width, kSegmentSize), lane = threadIdx.x % kWarpSize;
  const float given = arguments.temperature[row];
  const double temperature = given > 0 ? given : 1.0f, bits_per_logit = 1 / (temperature * kLn2);

  for (int index = threadIdx.x / kWarpSize; index < count; index += blockDim.x / kWarpSize) {
    const Segment segment = sum_segment<kEntropy>(logits, index * kSegmentSize, bits_per_logit);
    if (lane == 0) segments[index] = segment;
  }
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;

  float lane_max = -INFINITY;
  for (int index = lane; index < count; index += kWarpSize) lane_max = fmaxf(lane_max, segments[index].max);
  const double max = warp_reduce(lane_max, Max{});
  double mass = 0, weighted = 0;
  for (int index = lane; index < count; index += kWarpSize) {
    const Segment segment = segments[index];
    if (segment.mass == 0.0f) continue;
    const double shift = (segment.max - max) * bits_per_logit, factor = exp2(shift);
    mass += segment.mass * factor;
    weighted += (segment.weighted + shift * segment.mass) * factor;
  }
  mass = warp_reduce(mass, Sum{});
  weighted = warp_reduce(weighted, Sum{});
  if (lane != 0) return;

  const int64_t token = arguments.tokens[row];
  const float logit = token >= 0 && token < logits.width ? static_cast<float>(logits[token]) : NAN;
  arguments.out[row] = token < 0 ? 0.0 : (logit - max) / temperature - log(mass);
  if (kEntropy) arguments.entropy[row] = log(mass) - kLn2 * weighted / mass;
}

void token_logprobs(Tensor logits, Tensor tokens, NumberOrTensor temperature, Tensor out,
                    MaybeTensor entropy) {
  switch_float(logits, [&](auto element) {
    using T = decltype(element);
    const Arguments<T> arguments{Rows<T>(logits), Indices(tokens), PerRow<float>(temperature),
                                 Elements<float>(out), Elements<float>(entropy)};
    const int64_t rows = arguments.logits.count(), segments = ceil_div(logits.size(-1), kSegmentSize);
    // Few rows need every warp they can get. With many, smaller blocks hide each other's serial ending.
    const int warps = power_of_two_for(segments, rows <= 256 ? 32 : 8);
    const auto kernel = entropy.has_value() ? row_logprob<T, true> : row_logprob<T, false>;
    launch(kernel, logits, rows, warps * kWarpSize, arguments, segments * sizeof(Segment));
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(token_logprobs, token_logprobs);

}  // namespace truewarp
