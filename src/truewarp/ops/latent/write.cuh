// Stores a token's row of the cache, as it is or as `quantize` codes it.
#pragma once

#include "../kv_cache/slots.cuh"
#include "../quantization/scales.cuh"
#include "truewarp/cuda/launch.cuh"
#include "widths.h"

namespace truewarp {

using quantization::kRunSize;

// A block takes a token, and a thread one run of its channels.
template <typename T>
class RowWriter {
 public:
  static constexpr int kThreads = 64;

  RowWriter(Tensor slots, int block, Tensor cache, const MaybeTensor& scales)
      : slots_(slots),
        cache_slots_(cache),
        cache_(scales.has_value() ? RowArray<T, 2>() : RowArray<T, 2>(cache)),
        codes_(scales.has_value() ? RowArray<uint8_t, 2>(cache) : RowArray<uint8_t, 2>()),
        scales_(scales),
        block_runs_(block / kRunSize),
        format_(cache.dtype().code == kDLInt ? Format::kInt8 : Format::kFp8),
        rule_(format_, false) {}

  __device__ Place place_of(int token) const { return cache_slots_.find(slots_[token]); }

  __device__ __forceinline__ void write(Place place, const quantization::Run<T>& run) const {
    const int channel = threadIdx.x * kRunSize;
    if (!place.exists) return;
    if (cache_) {
      const Row<T> row = cache_.row(place.page, place.row);
      store(row, channel, run[0]);
      store(row, channel + kPackSize, run[1]);
      return;
    }

    const quantization::Scale scale = rule_(extent_of_block(run));
    if (threadIdx.x >= kRuns) return;
    if (threadIdx.x % block_runs_ == 0)
      scales_.row(place.page, place.row)[threadIdx.x / block_runs_] = scale.wide;
    const uint4 codes = format_ == Format::kFp8 ? quantization::encode<Code::kE4m3>(run, scale)
                                                : quantization::encode<Code::kInt8>(run, scale);
    const Row<uint8_t> row = codes_.row(place.page, place.row);
    if (row.aligned) {
      *reinterpret_cast<uint4*>(row.data + channel) = codes;
    } else {
      const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
      for (int i = 0; i < kRunSize; ++i) row[channel + i] = words[i / 4] >> i % 4 * 8;
    }
  }

 private:
  using Code = quantization::Code;
  using Extent = quantization::Extent<false>;
  using Format = quantization::Format;

  // The narrowest scale covers a span.
  static constexpr int kRuns = kCacheWidth / kRunSize, kSpanRuns = 64 / kRunSize;

  __device__ __forceinline__ Extent extent_of_block(const quantization::Run<T>& run) const {
    __shared__ quantization::Size spans[kThreads / kSpanRuns];
    Extent extent = quantization::extent_of<false>(run, threadIdx.x < kRuns);
    extent.include_team(kSpanRuns);
    if (threadIdx.x % kSpanRuns == 0) spans[threadIdx.x / kSpanRuns] = extent.sides[0];
    __syncthreads();
    const int first = threadIdx.x / block_runs_ * block_runs_;
    for (int other = first; other < min(first + block_runs_, kRuns); other += kSpanRuns)
      extent.include({{spans[other / kSpanRuns]}});
    return extent;
  }

  Indices slots_;
  Slots cache_slots_;
  // One of the first two is there.
  RowArray<T, 2> cache_;
  RowArray<uint8_t, 2> codes_;
  RowArray<float, 2> scales_;
  int block_runs_;
  Format format_;
  quantization::WideRule rule_;
};

}  // namespace truewarp
