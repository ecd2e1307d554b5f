// Stores each token's latent and rotary key in its row of the cache, as they are or as `quantize` codes them.
#include "../kv_cache/slots.cuh"
#include "../quantization/scales.cuh"
#include "truewarp/cuda/launch.cuh"
#include "widths.h"

namespace truewarp {
namespace {

using quantization::Code;
using quantization::Extent;
using quantization::Format;
using quantization::kRunSize;

// A block takes a token, and a thread one run of its channels. The narrowest scale covers a span.
constexpr int kRuns = kCacheWidth / kRunSize, kThreads = 64, kSpanRuns = 64 / kRunSize;

template <typename T>
struct Write {
  RowArray<T, 1> latent, rotary;
  Indices slots;
  Slots cache_slots;
  // One of the first two is there.
  RowArray<T, 2> cache;
  RowArray<uint8_t, 2> codes;
  RowArray<float, 2> scales;
  int block_runs;
  Format format;
  quantization::WideRule rule;
};

template <typename T>
__device__ __forceinline__ Extent<false> extent_of_block(const quantization::Run<T>& run, int block_runs) {
  __shared__ quantization::Size spans[kThreads / kSpanRuns];
  Extent<false> extent = quantization::extent_of<false>(run, threadIdx.x < kRuns);
  extent.include_team(kSpanRuns);
  if (threadIdx.x % kSpanRuns == 0) spans[threadIdx.x / kSpanRuns] = extent.sides[0];
  __syncthreads();
  const int first = threadIdx.x / block_runs * block_runs;
  for (int other = first; other < min(first + block_runs, kRuns); other += kSpanRuns)
    extent.include({{spans[other / kSpanRuns]}});
  return extent;
}

template <typename T>
__global__ void __launch_bounds__(kThreads) write_rows(const __grid_constant__ Write<T> write) {
  admit_next_kernel();
  await_inputs();
  const int token = blockIdx.x, channel = threadIdx.x * kRunSize;
  const bool is_latent = channel < kLatentWidth;
  const Row<T> source = is_latent ? write.latent.row(token) : write.rotary.row(token);
  const int column = is_latent ? channel : channel - kLatentWidth;
  const quantization::Run<T> run = {load(source, column), load(source, column + kPackSize)};
  const Place place = write.cache_slots.find(write.slots[token]);
  if (!place.exists) return;
  if (write.cache) {
    const Row<T> row = write.cache.row(place.page, place.row);
    store(row, channel, run[0]);
    store(row, channel + kPackSize, run[1]);
    return;
  }

  const quantization::Scale scale = write.rule(extent_of_block(run, write.block_runs));
  if (threadIdx.x >= kRuns) return;
  if (threadIdx.x % write.block_runs == 0)
    write.scales.row(place.page, place.row)[threadIdx.x / write.block_runs] = scale.wide;
  const uint4 codes = write.format == Format::kFp8 ? quantization::encode<Code::kE4m3>(run, scale)
                                                   : quantization::encode<Code::kInt8>(run, scale);
  const Row<uint8_t> row = write.codes.row(place.page, place.row);
  if (row.aligned) {
    *reinterpret_cast<uint4*>(row.data + channel) = codes;
  } else {
    const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < kRunSize; ++i) row[channel + i] = words[i / 4] >> i % 4 * 8;
  }
}

void write_latent(Tensor latent, Tensor rotary, Tensor slots, int block, Tensor cache, MaybeTensor scales) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    const Format format = cache.dtype().code == kDLInt ? Format::kInt8 : Format::kFp8;
    const Write<T> write{RowArray<T, 1>(latent),
                         RowArray<T, 1>(rotary),
                         Indices(slots),
                         Slots(cache),
                         scales.has_value() ? RowArray<T, 2>() : RowArray<T, 2>(cache),
                         scales.has_value() ? RowArray<uint8_t, 2>(cache) : RowArray<uint8_t, 2>(),
                         RowArray<float, 2>(scales),
                         block / kRunSize,
                         format,
                         quantization::WideRule(format, false)};
    launch(write_rows<T>, latent, latent.size(0), kThreads, write);
  };
  latent.dtype().code == kDLBfloat ? run(__nv_bfloat16{}) : run(__half{});
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(write_latent, write_latent);

}  // namespace truewarp
