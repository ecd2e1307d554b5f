// What packed weights need besides products: their rows decoded, and x put in the order of their columns.
#include <tvm/ffi/string.h>

#include "truewarp/cuda/launch.cuh"

namespace truewarp::weight_only {
namespace {

constexpr int kThreads = 256;

// A grid has few blocks along y, so rows go along x. Each block takes every gridDim.y-th run of columns.
dim3 grid_for(int64_t rows, int64_t columns) {
  return dim3(rows, std::min<int64_t>(ceil_div(columns, rows < 1024 ? kThreads : 8 * kThreads), 1024));
}

template <typename Body>
__device__ __forceinline__ void each_column(int64_t columns, Body body) {
#pragma unroll 4
  for (int64_t column = blockIdx.y * kThreads + threadIdx.x; column < columns; column += gridDim.y * kThreads)
    body(column);
}

struct Gather {
  Rows<uint16_t> x, out;
  Indices order;
};

__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ Gather work) {
  const Row<uint16_t> source = work.x[blockIdx.x], target = work.out[blockIdx.x];
  await_inputs();
  admit_next_kernel();
  each_column(target.width, [&](int64_t column) {
    const int64_t from = work.order[column];
    target[column] = from >= 0 && from < source.width ? source[from] : 0;
  });
}

void gather_columns(Tensor x, Tensor order, Tensor out) {
  const Gather work{Rows<uint16_t>(x), Rows<uint16_t>(out), Indices(order)};
  launch(gather_kernel, x, grid_for(work.out.count(), work.out.width()), kThreads, work);
}

template <typename T, typename Out>
struct Decoding {
  Rows<uint8_t> values, zeros;
  Rows<T> scales;
  int bits, block_shift;
  bool ordered, looks_up;
  Indices order, tokens;
  Rows<Out> out;
};

// The place of a column's code in its row: see packing.py.
__device__ __forceinline__ int64_t place_of(int64_t column, int bits) {
  return bits == 8 ? column : column / 32 * 32 + column % 8 * 4 + column % 32 / 8;
}

template <typename T, typename Out>
__global__ void __launch_bounds__(kThreads) decode_kernel(const __grid_constant__ Decoding<T, Out> work) {
  const Row<Out> target = work.out[blockIdx.x];
  await_inputs();
  admit_next_kernel();
  const int64_t row = work.looks_up ? work.tokens[blockIdx.x] : blockIdx.x;
  if (row < 0 || row >= work.values.count())
    return each_column(target.width, [&](int64_t column) { target[column] = static_cast<Out>(0.0f); });
  const Row<uint8_t> values = work.values[row], zeros = work.zeros[row];
  const Row<T> scales = work.scales[row];
  each_column(target.width, [&](int64_t column) {
    const int64_t bit = place_of(column, work.bits) * work.bits, group = column >> work.block_shift;
    const int code = values[bit / 8] >> bit % 8 & ((1 << work.bits) - 1);
    const int64_t to = work.ordered ? work.order[column] : column;
    if (to >= 0 && to < target.width)
      target[to] =
          static_cast<Out>(static_cast<float>(code - zeros[group]) * static_cast<float>(scales[group]));
  });
}

void decode_packed_rows(Tensor values, Tensor scales, Tensor zeros, MaybeTensor /*global_scales*/,
                        tvm::ffi::String /*format*/, int64_t /*block_rows*/, int64_t block_columns,
                        MaybeTensor order, MaybeTensor tokens, Tensor out) {
  const auto indices = [](const MaybeTensor& given) {
    return given.has_value() ? Indices(given.value()) : Indices();
  };
  switch_float(scales, [&](auto element) {
    switch_flag(out.dtype().bits == 32, [&](auto wide) {
      using T = decltype(element);
      using Out = std::conditional_t<decltype(wide)::value, float, T>;
      const Decoding<T, Out> work{Rows<uint8_t>(values),
                                  Rows<uint8_t>(zeros),
                                  Rows<T>(scales),
                                  static_cast<int>(8 * values.size(-1) / out.size(-1)),
                                  block_columns ? __builtin_ctzll(block_columns) : 63,
                                  order.has_value(),
                                  tokens.has_value(),
                                  indices(order),
                                  indices(tokens),
                                  Rows<Out>(out)};
      launch(decode_kernel<T, Out>, out, grid_for(work.out.count(), work.out.width()), kThreads, work);
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gather_columns, gather_columns);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(decode_packed_rows, decode_packed_rows);

}  // namespace truewarp::weight_only
