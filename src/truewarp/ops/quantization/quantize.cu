#include "rows.cuh"
#include "squares.cuh"

namespace truewarp::quantization {
namespace {

// The rows of a tensor, as they are.
template <typename T>
struct Stored {
  Rows<T> x;

  template <int kRuns>
  __device__ auto open(const Place<kRuns, true>& place) const {
    const Row<T> row = x[place.row];
    place.locate(row);
    return [row](const Place<kRuns, true>& place, Run<T>(&runs)[kRuns]) { place.load(row, runs); };
  }
};

// For fp32, odd strides and widths, and rows that are too wide to hold. A team walks along its row, twice if
// a scale spans it.
template <typename T>
__global__ void __launch_bounds__(kHeldRuns / 2)
    quantize_any_rows(const __grid_constant__ Job<Stored<T>> job) {
  admit_next_kernel();
  const Target& target = job.target;
  const uint32_t team = blockIdx.x * blockDim.y + threadIdx.y, row = team < job.rows ? team : 0;
  await_inputs();
  const bool wanted = team < job.rows && (!target.has_counts || target.is_in_use(row));
  if (!__syncthreads_or(wanted)) return;
  const auto for_each_run = [&](auto body) {
#pragma unroll 1
    for (int64_t start = 0; start < job.row_runs; start += blockDim.x) {
      const Place<1, false> place{row, start + threadIdx.x, job.row_runs, wanted};
      Run<T> runs[1];
      place.load(job.source.x[row], runs);
      if (target.hadamard) rotate(runs);
      Extent<true> extents[1];
      measure(target, place, runs, extents);
      body(place, runs, extents);
    }
  };
  Scale scale = target.given(row);
  if (target.scales_rows) {
    Extent<true> extent;
    for_each_run([&](const auto&, const auto&, const auto& extents) { extent.include(extents[0]); });
    extent.include_team(blockDim.x);
    scale = target.scale_block(extent, row, 0, wanted && threadIdx.x == 0);
  }
  for_each_run([&](const auto& place, const auto& runs, const auto& extents) {
    quantize_runs(target, place, runs, extents, scale, target.values[row]);
  });
}

void quantize(Tensor x, TW_TARGET_PARAMETERS) {
  const Target target(TW_TARGET_ARGUMENTS);
  switch_float(x, [&](auto element) {
    using T = decltype(element);
    if (target.has_tall_blocks) return launch_squares<T>(x, target);
    const Stored<T> source{Rows<T>(x)};
    if constexpr (sizeof(T) == 2) {
      if (in_whole_runs(source.x) && launch_rows<T>(x, source, target)) return;
    }
    const uint32_t rows = source.x.count(), runs = ceil_div(target.width, kRunSize);
    const dim3 block = block_for(team_for(std::min<uint32_t>(runs, kHeldRuns / 2)));
    launch(quantize_any_rows<T>, x, ceil_div(rows, block.y), block,
           Job<Stored<T>>{rows, runs, source, target});
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(quantize, quantize);

}  // namespace truewarp::quantization
