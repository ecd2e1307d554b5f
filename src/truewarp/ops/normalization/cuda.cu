#include "add.cuh"
#include "usual.h"

namespace truewarp {
namespace {

// One tensor to normalise, with a team for each row.
template <typename T>
struct Job {
  Teams teams;
  Norm norm;
  Divisor weight_rows;
  RowArray<T, 1> weight;
  Rows<T> x, out;

  Job(Tensor input, Tensor weights, double eps, double weight_offset, Tensor output)
      : norm(input.size(-1), eps, weight_offset),
        weight_rows(weights.ndim() == 2 ? weights.size(0) : 1),
        weight(weights),
        x(input),
        out(output) {
    teams = Teams(x.count(), norm_team_size(x.width()));
  }

  bool is_whole() const { return in_whole_packs(x, weight, out) && Norm::is_held(x.width()); }
};

// What one thread has to do with a job.
template <typename T, bool kWhole>
struct Task {
  uint32_t row;
  Share<kHeldPacks, kWhole> share;
  Row<T> x, weight, out;

  __device__ Task(const Job<T>& job, uint32_t block) {
    const uint32_t team = job.teams.index(block);
    row = job.teams.has(team) ? team : 0;
    share.column = job.teams.has(team) ? job.teams.member() * kPackSize : job.x.width();
    share.stride = job.teams.size() * kPackSize;
    x = job.x[row];
    weight = job.weight.row(row % job.weight_rows);
    out = job.out[row];
    // With one width, the bounds of all three are one comparison.
    weight.width = out.width = x.width;
    share.prefetch(weight, team == 0);
    share.locate(x);
  }
};

template <typename T, bool kWhole>
__device__ __forceinline__ void normalize_block(const Job<T>& job, uint32_t block) {
  admit_next_kernel();
  const Task<T, kWhole> task(job, block);
  await_inputs();
  job.norm.normalize(
      task.share, [&](auto share) { return share.load(task.x); }, task.x, task.weight, task.out);
}

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxThreads) normalize_one(const __grid_constant__ Job<T> job) {
  normalize_block<T, kWhole>(job, blockIdx.x);
}

template <typename T>
struct TwoJobs {
  uint32_t first_blocks;
  Job<T> jobs[2];
};

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxThreads) normalize_two(const __grid_constant__ TwoJobs<T> both) {
  const bool is_first = blockIdx.x < both.first_blocks;
  normalize_block<T, kWhole>(both.jobs[is_first ? 0 : 1], blockIdx.x - (is_first ? 0 : both.first_blocks));
}

template <typename T>
struct SumJob {
  Job<T> job;
  Rows<T> residual, total;
};

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kMaxThreads) add_and_normalize(const __grid_constant__ SumJob<T> sum) {
  admit_next_kernel();
  const Task<T, kWhole> task(sum.job, blockIdx.x);
  Row<T> residual = sum.residual[task.row], total = sum.total[task.row];
  residual.width = total.width = task.x.width;
  task.share.prefetch(residual);
  await_inputs();
  const auto add_and_store = [&](auto share) {
    const HeldPacks<T> left = share.load(task.x), right = share.load(residual);
    scheduling_fence();
    const HeldPacks<T> packs = add(left, right);
    share.store(total, packs);
    return packs;
  };
  sum.job.norm.normalize(task.share, add_and_store, total, task.weight, task.out);
}

void rms_norm(Tensor x, Tensor weight, MaybeTensor second, MaybeTensor second_weight, double eps,
              double weight_offset, Tensor out, MaybeTensor second_out) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const Job<T> job(x, weight, eps, weight_offset, out);
    if (!second.has_value()) {
      const int threads = job.teams.block_threads();
      return launch(job.is_whole() ? normalize_one<T, true> : normalize_one<T, false>, x,
                    job.teams.blocks(threads), threads, job);
    }
    const Job<T> other(second.value(), second_weight.value(), eps, weight_offset, second_out.value());
    const int threads = std::max(job.teams.block_threads(), other.teams.block_threads());
    const TwoJobs<T> both{job.teams.blocks(threads), {job, other}};
    launch(job.is_whole() && other.is_whole() ? normalize_two<T, true> : normalize_two<T, false>, x,
           both.first_blocks + other.teams.blocks(threads), threads, both);
  });
}

bool try_rms_norm(Tensor x, Tensor weight, double eps, double weight_offset, Tensor out) {
  if (!is_usual_norm(x, weight, eps, weight_offset, out)) return false;
  rms_norm(x, weight, {}, {}, eps, weight_offset, out, {});
  return true;
}

void add_rms_norm(Tensor x, Tensor residual, Tensor weight, double eps, double weight_offset, Tensor out,
                  Tensor total) {
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    const SumJob<T> sum{Job<T>(x, weight, eps, weight_offset, out), Rows<T>(residual), Rows<T>(total)};
    const bool whole = sum.job.is_whole() && in_whole_packs(sum.residual, sum.total);
    const int threads = sum.job.teams.block_threads();
    launch(whole ? add_and_normalize<T, true> : add_and_normalize<T, false>, x, sum.job.teams.blocks(threads),
           threads, sum);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(rms_norm, rms_norm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(try_rms_norm, try_rms_norm);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(add_rms_norm, add_rms_norm);

}  // namespace truewarp
