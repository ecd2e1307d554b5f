// Quantises in blocks of 128 by 128, each held in the registers of one block of threads.
#pragma once

#include "target.cuh"
#include "truewarp/cuda/launch.cuh"

namespace truewarp::quantization {

constexpr int kSquareSide = kGroupLanes * kRunSize, kSquareThreads = 256;
constexpr int kRowsAtOnce = kSquareThreads / kGroupLanes, kSquareRuns = kSquareSide / kRowsAtOnce;

template <typename T>
struct Squares {
  Divisor across, down;
  Rows<T> x;
  Target target;
};

template <typename T, bool kWhole>
__global__ void __launch_bounds__(kSquareThreads, kWhole ? 4 : 1)
    quantize_squares(const __grid_constant__ Squares<T> job) {
  admit_next_kernel();
  const Target& target = job.target;
  const uint32_t band = blockIdx.x / job.across, square = blockIdx.x % job.across, matrix = band / job.down;
  const uint32_t top = band % job.down * kSquareSide + threadIdx.x / kGroupLanes;
  const int64_t index = int64_t{square} * kGroupLanes + threadIdx.x % kGroupLanes;
  const bool in_row = index * kRunSize < target.width;
  await_inputs();
  const uint32_t height =
      target.has_counts ? clamp(target.counts[matrix], 0, target.matrix_height) : target.matrix_height;
  // A run past the edge reads another in its place.
  const auto row = [&](int run) {
    return matrix * target.matrix_height + min(top + run * kRowsAtOnce, target.matrix_height - 1);
  };
  const auto is_inside = [&](int run) { return in_row && top + run * kRowsAtOnce < height; };
  Run<T> runs[kSquareRuns];
#pragma unroll
  for (int i = 0; i < kSquareRuns; ++i)
    runs[i] = load_run<kWhole>(job.x[row(i)], in_row ? index * kRunSize : 0);
  if (target.hadamard) rotate(runs);

  const auto find_scale = [&](auto two_sided) {
    constexpr bool kTwoSided = decltype(two_sided)::value;
    Extent<kTwoSided> extent;
#pragma unroll
    for (int i = 0; i < kSquareRuns; ++i) extent.include(extent_of<kTwoSided>(runs[i], is_inside(i)));
    extent.include_team(kSquareThreads);
    return target.scale_block(extent, band, square, threadIdx.x == 0);
  };
  const Scale scale =
      !kWhole || target.has_zeros() ? find_scale(std::true_type{}) : find_scale(std::false_type{});
#pragma unroll
  for (int i = 0; i < kSquareRuns; ++i) {
    const uint4 codes = target.format == Format::kFp8 ? encode<Code::kE4m3>(runs[i], scale)
                                                      : encode<Code::kInt8>(runs[i], scale);
    store_codes<Code::kInt8, kWhole>(target.values[row(i)], index, codes, is_inside(i));
  }
}

template <typename T>
void launch_squares(Tensor x, const Target& target) {
  const int64_t across = target.wide.width(), squares = target.wide.count() * across;
  if (squares > INT32_MAX) TVM_FFI_THROW(ValueError) << "too many blocks for one launch: " << squares;
  const Divisor down(ceil_div(target.matrix_height, kSquareSide));
  const Squares<T> job{Divisor(across), down, Rows<T>(x), target};
  const bool whole = in_whole_runs(job.x) && target.is_whole();
  launch(whole ? quantize_squares<T, sizeof(T) == 2> : quantize_squares<T, false>, x, squares, kSquareThreads,
         job);
}

}  // namespace truewarp::quantization
