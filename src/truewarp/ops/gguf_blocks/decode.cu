// Decodes rows of GGUF blocks: all of them, or those that token ids name.
#include "formats.h"
#include "reader.cuh"
#include "truewarp/cuda/launch.cuh"

namespace truewarp::gguf {
namespace {

constexpr int kThreads = 128, kPartsAtOnce = kThreads / 4;

template <typename T>
struct Decoding {
  Rows<const uint8_t> table;
  const uint8_t* book;
  bool by_token;
  Indices tokens;
  Rows<T> out;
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

// One block of threads to a row.
template <typename Format, typename T>
__global__ void __launch_bounds__(kThreads) decode_row(const __grid_constant__ Decoding<T> work) {
  admit_next_kernel();
  await_inputs();
  const uint64_t id = work.by_token ? work.tokens[blockIdx.x] : blockIdx.x;
  const uint8_t* blocks = id < static_cast<uint64_t>(work.table.count()) ? work.table[id].data : nullptr;
  const Row<T> target = work.out[blockIdx.x];
  const int quarter = threadIdx.x % 4;
  // A thread has the same part of every block that it meets, so its offsets and shifts are found once.
  static_assert(kPartsAtOnce % Format::kParts == 0);
  const int part = threadIdx.x / 4 % Format::kParts;
#pragma unroll 1
  for (uint64_t block = threadIdx.x / 4 / Format::kParts; block < target.width / Format::kColumns;
       block += kPartsAtOnce / Format::kParts) {
    const float4 weights =
        blocks ? weights_of<Format>({blocks + block * Format::kBytes, work.book, quarter}, part)
               : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    const int64_t column = block * Format::kColumns + part * kPartColumns + 2 * quarter;
    store_pair(target, column, weights.x, weights.y);
    store_pair(target, column + 8, weights.z, weights.w);
  }
}

void decode(Tensor values, tvm::ffi::String format, MaybeTensor book, MaybeTensor tokens, Tensor out) {
  switch_float(out, [&](auto element) {
    using T = decltype(element);
    const Decoding<T> work{Rows<const uint8_t>(values), bytes_of(book), tokens.has_value(),
                           tokens.has_value() ? Indices(tokens.value()) : Indices(), Rows<T>(out)};
    switch_format(format, [&](auto known) {
      launch(decode_row<decltype(known), T>, out, work.out.count(), kThreads, work);
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gguf_decode, decode);

}  // namespace truewarp::gguf
