// A team of threads normalises one row. The team's size follows from the width alone: member m sums the
// squares of packs m, m + team, ... in order, and a butterfly joins the members.
#include "truewarp/cuda/launch.cuh"
#include "truewarp/cuda/reduce.cuh"

namespace truewarp {
namespace {

// Packs that a thread keeps in registers between the two passes. Wider rows are read twice.
constexpr int kHeldPacks = 2;
constexpr int kMinBlockThreads = 128;

// One tensor to normalise. `residual` and `total` are present together or not at all.
template <typename T>
struct Job {
  Rows<T> x, weight, out, residual, total;
  int team = 1;

  Job() = default;
  Job(Tensor input, Tensor weights, Tensor output)
      : x(input),
        weight(weights),
        out(output),
        team(power_of_two_for(ceil_div(x.width(), kHeldPacks * kPackSize), kMaxThreads)) {}
};

template <typename T>
struct Arguments {
  Job<T> jobs[2];
  uint32_t first_job_blocks;
  float eps, weight_offset;
};

template <typename T>
__device__ __forceinline__ Pack<T> add(const Pack<T>& left, const Pack<T>& right) {
  Floats sum = widen(left);
  const Floats other = widen(right);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) sum[i] += other[i];
  return round_to<T>(sum);
}

template <typename T>
__device__ __forceinline__ float add_squares(float sum, const Pack<T>& pack) {
  const Floats values = widen(pack);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) sum = fmaf(values[i], values[i], sum);
  return sum;
}

template <typename T>
__device__ __forceinline__ Pack<T> scaled(const Pack<T>& pack, float scale, const Pack<T>& weight,
                                          float offset) {
  Floats values = widen(pack);
  const Floats weights = widen(weight);
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) values[i] = values[i] * scale * (weights[i] + offset);
  return round_to<T>(values);
}

template <typename T, bool kResidual>
__global__ void __launch_bounds__(kMaxThreads) normalize(const __grid_constant__ Arguments<T> arguments) {
  admit_next_kernel();
  await_inputs();
  const bool is_first = kResidual || blockIdx.x < arguments.first_job_blocks;
  const Job<T>& job = arguments.jobs[is_first ? 0 : 1];
  const int64_t block = is_first ? blockIdx.x : blockIdx.x - arguments.first_job_blocks;
  const int64_t own_row = (block * blockDim.x + threadIdx.x) >> (__ffs(job.team) - 1);

  // A team without a row still joins the reduction, as if all its packs lay past the row's end.
  const bool has_row = own_row < job.x.count();
  const uint32_t row = has_row ? own_row : 0;
  const int64_t width = job.x.width(), stride = job.team * kPackSize;
  const int64_t start = has_row ? (threadIdx.x & (job.team - 1)) * kPackSize : width;
  const uint32_t heads = job.weight.count();
  const Row<T> x = job.x[row], weight = job.weight[heads == 1 ? 0 : row % heads], out = job.out[row];
  const Row<T> residual = job.residual[row], total = job.total[row];

  // All loads go out before the first is waited for.
  Pack<T> held[kHeldPacks], addends[kHeldPacks], weights[kHeldPacks];
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) {
    held[i] = load(x, start + i * stride);
    if (kResidual) addends[i] = load(residual, start + i * stride);
    weights[i] = load(weight, start + i * stride);
  }
  float squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i) {
    if (kResidual) held[i] = add(held[i], addends[i]);
    squares = add_squares(squares, held[i]);
    if (kResidual) store(total, start + i * stride, held[i]);
  }
#pragma unroll 1
  for (int64_t column = start + kHeldPacks * stride; column < width; column += stride) {
    const Pack<T> pack = kResidual ? add(load(x, column), load(residual, column)) : load(x, column);
    squares = add_squares(squares, pack);
    if (kResidual) store(total, column, pack);
  }

  const float scale = 1.0f / sqrtf(team_reduce(squares, Sum{}, job.team) / width + arguments.eps);
#pragma unroll
  for (int i = 0; i < kHeldPacks; ++i)
    store(out, start + i * stride, scaled(held[i], scale, weights[i], arguments.weight_offset));
#pragma unroll 1
  for (int64_t column = start + kHeldPacks * stride; column < width; column += stride) {
    store(out, column,
          scaled(load(kResidual ? total : x, column), scale, load(weight, column), arguments.weight_offset));
  }
}

template <bool kResidual, typename T>
void launch_jobs(Tensor x, const Job<T>& first, const Job<T>& second, float eps, float weight_offset) {
  const int threads = std::max({first.team, second.team, kMinBlockThreads});
  const auto blocks = [&](const Job<T>& job) -> uint32_t {
    return ceil_div(job.x.count(), threads / job.team);
  };
  const Arguments<T> arguments{{first, second}, blocks(first), eps, weight_offset};
  launch(normalize<T, kResidual>, x, blocks(first) + blocks(second), threads, arguments);
}

void rms_norm(Tensor x, Tensor weight, MaybeTensor second, MaybeTensor second_weight, double eps,
              double weight_offset, Tensor out, MaybeTensor second_out) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Job<T> other =
        second.has_value() ? Job<T>(second.value(), second_weight.value(), second_out.value()) : Job<T>();
    launch_jobs<false>(x, Job<T>(x, weight, out), other, eps, weight_offset);
  });
}

void add_rms_norm(Tensor x, Tensor residual, Tensor weight, double eps, double weight_offset, Tensor out,
                  Tensor total) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    Job<T> job(x, weight, out);
    job.residual = Rows<T>(residual);
    job.total = Rows<T>(total);
    launch_jobs<true>(x, job, Job<T>(), eps, weight_offset);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm, rms_norm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_rms_norm, add_rms_norm);

}  // namespace truewarp
