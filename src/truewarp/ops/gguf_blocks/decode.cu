// Decodes rows of GGUF blocks: all of them, or those that token ids name.
#include "formats.h"
#include "reader.cuh"
#include "truewarp/cuda/launch.cuh"

namespace truewarp::gguf {
namespace {

constexpr int kThreads = 128, kPartsAtOnce = kThreads / 4;

struct Decoding {
  Rows<const uint8_t> table;
  const uint8_t* book;
  bool by_token;
  Indices tokens;
  int64_t blocks_in_row;
  // One of these is set. A kernel for each would treble the time to compile.
  Rows<__nv_bfloat16> bf16;
  Rows<__half> fp16;
  Rows<float> fp32;
};

template <typename T>
__device__ __forceinline__ void store_pair(const Row<T>& row, int64_t column, float low, float high) {
  if (!row.aligned) {
    row[column] = static_cast<T>(low);
    row[column + 1] = static_cast<T>(high);
  } else if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<float2*>(row.data + column) = make_float2(low, high);
  } else {
    *reinterpret_cast<uint32_t*>(row.data + column) = round_pair<T>(low, high);
  }
}

template <typename T>
__device__ __forceinline__ void store_quarter(const Rows<T>& out, int64_t column, float4 weights) {
  if (!out) return;
  const Row<T> row = out[blockIdx.x];
  store_pair(row, column, weights.x, weights.y);
  store_pair(row, column + 8, weights.z, weights.w);
}

// One block of threads to a row.
template <typename Format>
__global__ void __launch_bounds__(kThreads) decode_row(const __grid_constant__ Decoding work) {
  await_inputs();
  admit_next_kernel();
  const uint64_t id = work.by_token ? work.tokens[blockIdx.x] : blockIdx.x;
  const uint8_t* blocks = id < static_cast<uint64_t>(work.table.count()) ? work.table[id].data : nullptr;
  // A thread has the same part of every block that it meets, so its offsets and shifts are found once.
  static_assert(kPartsAtOnce % Format::kParts == 0);
  const int quarter = threadIdx.x % 4, part = threadIdx.x / 4 % Format::kParts;
#pragma unroll 1
  for (int64_t block = threadIdx.x / 4 / Format::kParts; block < work.blocks_in_row;
       block += kPartsAtOnce / Format::kParts) {
    float4 weights = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    if (blocks) weights = weights_of<Format>({blocks + block * Format::kBytes, work.book, quarter}, part);
    const int64_t column = block * Format::kColumns + part * kPartColumns + 2 * quarter;
    store_quarter(work.bf16, column, weights);
    store_quarter(work.fp16, column, weights);
    store_quarter(work.fp32, column, weights);
  }
}

template <typename T>
Rows<T> rows_if_of_type(Tensor tensor) {
  bool matches = false;
  switch_float(tensor, [&](auto element) { matches = std::is_same_v<decltype(element), T>; });
  return matches ? Rows<T>(tensor) : Rows<T>();
}

void decode(Tensor values, tvm::ffi::String format, MaybeTensor book, MaybeTensor tokens, Tensor out) {
  if (out.numel() == 0) return;
  switch_format(format, [&](auto known) {
    const Decoding work{Rows<const uint8_t>(values),
                        bytes_of(book),
                        tokens.has_value(),
                        tokens.has_value() ? Indices(tokens.value()) : Indices(),
                        out.size(-1) / known.kColumns,
                        rows_if_of_type<__nv_bfloat16>(out),
                        rows_if_of_type<__half>(out),
                        rows_if_of_type<float>(out)};
    launch(decode_row<decltype(known)>, out, out.numel() / out.size(-1), kThreads, work);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gguf_decode, decode);

}  // namespace truewarp::gguf
