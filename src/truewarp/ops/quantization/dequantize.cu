#include "scales.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp::quantization {
namespace {

constexpr int kDecodedRuns = 2;

template <typename T>
struct Decoding {
  Teams teams;
  Format format;
  bool hadamard, has_tokens;
  // A column's block is this many bits to the right.
  int column_shift;
  uint32_t rows, blocks_down;
  Divisor pieces, matrix_rows, block_rows;
  Indices tokens;
  Rows<uint8_t> values;
  // The fp32 scales or global scales, and the zero points or scales of one byte.
  Rows<float> wide;
  Rows<int8_t> narrow;
  Rows<T> out;
};

// The `kBytes` from `first` on, with zeros past the row's end.
template <int kBytes>
__device__ __forceinline__ uint64_t load_codes(const Row<uint8_t>& row, int64_t first) {
  if (row.aligned && first + kBytes <= row.width)
    return *reinterpret_cast<const std::conditional_t<kBytes == 8, uint64_t, uint32_t>*>(row.data + first);
  uint64_t bytes = 0;
#pragma unroll 1
  for (int i = 0; i < kBytes && first + i < row.width; ++i) bytes |= uint64_t{row[first + i]} << 8 * i;
  return bytes;
}

template <Code kCode>
__device__ __forceinline__ Floats decode(uint64_t codes, Format format, const Scale& scale) {
  float step = scale.wide;
  if constexpr (kCode == Code::kE2m1)
    step = format == Format::kNvfp4 ? from_e4m3(scale.narrow).x * scale.wide : from_e8m0(scale.narrow & 0xFF);
  Floats values;
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    if constexpr (kCode == Code::kE2m1) {
      values[i] = from_e2m1(codes >> 4 * i) * step;
    } else if constexpr (kCode == Code::kE4m3) {
      const float2 pair = from_e4m3(codes >> 16 * (i / 2));
      values[i] = (i % 2 ? pair.y : pair.x) * step;
    } else {
      values[i] = (static_cast<int8_t>(codes >> 8 * i) - scale.narrow) * step;
    }
  }
  return values;
}

template <typename T>
__global__ void __launch_bounds__(kTeamBlockThreads) decode_rows(const __grid_constant__ Decoding<T> job) {
  admit_next_kernel();
  const bool wanted = job.teams.has(job.teams.index());
  const uint32_t team = wanted ? job.teams.index() : 0, place = team / job.pieces;
  const int stride = job.teams.size() * kRunSize;
  // Two lanes take the packs of their two runs by turns, so that each store fills whole sectors of 32 bytes.
  const int pair = job.teams.member() / 2, turn = job.teams.member() % 2;
  const int64_t start =
      int64_t{team % job.pieces} * kDecodedRuns * stride + pair * 2 * kRunSize + turn * kPackSize;
  const auto column = [&](int run, int pack) { return start + run * stride + pack * kRunSize; };
  const Row<T> out = job.out[place];
  await_inputs();
  const int64_t token = job.has_tokens ? job.tokens[place] : place;
  const bool exists = token >= 0 && token < job.rows;
  const uint32_t row = exists ? token : 0;
  const uint32_t band = row / job.matrix_rows * job.blocks_down + row % job.matrix_rows / job.block_rows;
  switch_code(job.format, [&](auto code) {
    constexpr Code kCode = decltype(code)::value;
    constexpr bool kFourBits = kCode == Code::kE2m1;
    const Row<uint8_t> values = job.values[row];
    const Row<float> wide = job.wide[band];
    const Row<int8_t> narrow = job.narrow[band];
    uint64_t codes[kDecodedRuns][kRunPacks] = {};
    Scale scales[kDecodedRuns][kRunPacks] = {};
#pragma unroll
    for (int i = 0; i < kDecodedRuns * kRunPacks; ++i) {
      const int run = i / kRunPacks, pack = i % kRunPacks;
      const int64_t first = column(run, pack), block = first >> job.column_shift;
      if (!exists || first >= out.width) continue;
      codes[run][pack] =
          kFourBits ? load_codes<kPackSize / 2>(values, first >> 1) : load_codes<kPackSize>(values, first);
      if (job.wide) scales[run][pack].wide = wide[kFourBits ? 0 : block];
      if (job.narrow) scales[run][pack].narrow = narrow[block];
    }
#pragma unroll
    for (int run = 0; run < kDecodedRuns; ++run) {
      Floats decoded[] = {decode<kCode>(codes[run][0], job.format, scales[run][0]),
                          decode<kCode>(codes[run][1], job.format, scales[run][1])};
      if (job.hadamard) rotate<kPackSize>(decoded);
#pragma unroll
      for (int pack = 0; pack < kRunPacks; ++pack) {
        if (wanted) store(out, column(run, pack), round_to<T>(decoded[pack]));
      }
    }
  });
}

void dequantize(Tensor values, Tensor scales, MaybeTensor zeros, MaybeTensor global_scales,
                tvm::ffi::String name, int64_t block_rows, int64_t block_columns, bool hadamard,
                MaybeTensor tokens, Tensor out) {
  switch_float(out, [&](auto element) {
    Decoding<decltype(element)> job;
    job.format = find_format(name, zeros.has_value());
    job.hadamard = hadamard;
    job.has_tokens = tokens.has_value();
    if (job.has_tokens) job.tokens = Indices(tokens.value());
    job.values = Rows<uint8_t>(values);
    job.wide = has_four_bits(job.format) ? Rows<float>(global_scales) : Rows<float>(scales);
    job.narrow = has_four_bits(job.format) ? Rows<int8_t>(scales) : Rows<int8_t>(zeros);
    job.out = Rows<decltype(element)>(out);

    const uint32_t height = values.ndim() > 1 ? values.size(-2) : 1;
    job.rows = job.values.count();
    job.blocks_down = scales.ndim() > 1 ? scales.size(-2) : 1;
    job.matrix_rows = Divisor(height);
    job.block_rows = Divisor(block_rows ? block_rows : height);
    job.column_shift = block_columns ? __builtin_ctz(block_columns) : 63;

    // A rotation takes two lanes.
    const int64_t shares = ceil_div(job.out.width(), kDecodedRuns * kRunSize);
    const int size = std::max(power_of_two_for(shares, kTeamBlockThreads), 2);
    job.pieces = Divisor(ceil_div(shares, size));
    job.teams = Teams(job.out.count() * ceil_div(shares, size), size);
    launch(decode_rows<decltype(element)>, out, job.teams.blocks(kTeamBlockThreads), kTeamBlockThreads, job);
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(dequantize, dequantize);

}  // namespace truewarp::quantization
