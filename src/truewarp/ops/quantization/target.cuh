// What a call asks for, and where its codes and scales go.
#pragma once

#include "scales.cuh"

// The last parameters of every native function that quantises: recipe.py's INPUTS and OUTPUTS.
#define TW_TARGET_PARAMETERS                                                                               \
  tvm::ffi::String format, int64_t block_rows, int64_t block_columns, MaybeTensor scale, MaybeTensor zero, \
      bool with_zeros, bool power_of_two, bool hadamard, MaybeTensor counts, Tensor values,                \
      MaybeTensor scales, MaybeTensor zeros, MaybeTensor global_scales
#define TW_TARGET_ARGUMENTS                                                                           \
  format, block_rows, block_columns, scale, zero, with_zeros, power_of_two, hadamard, counts, values, \
      scales, zeros, global_scales

namespace truewarp::quantization {

struct Target {
  Format format;
  WideRule wide_rule;
  bool hadamard, has_counts, has_tall_blocks;
  // Whether an fp32 scale is to be found for each row.
  bool scales_rows;
  // A group has 2^`group_bits` runs. Without groups this is -1.
  int group_bits;
  int64_t width;
  uint32_t matrix_height;
  Divisor matrix_rows;
  Rows<uint8_t> values;
  // A `Scale`'s two parts, as they are found and as they are given.
  Rows<float> wide, given_wide;
  Rows<int8_t> narrow, given_narrow;
  Indices counts;

  explicit Target(TW_TARGET_PARAMETERS)
      : format(find_format(format, with_zeros)),
        wide_rule(this->format, power_of_two),
        hadamard(hadamard),
        has_counts(counts.has_value()),
        has_tall_blocks(block_rows > 1),
        group_bits(block_columns ? __builtin_ctz(block_columns / kRunSize) : -1),
        matrix_height(values.ndim() > 1 ? values.size(-2) : 1),
        matrix_rows(matrix_height),
        values(values),
        given_wide(scale),
        given_narrow(zero) {
    const bool four_bits = has_four_bits(this->format);
    scales_rows = !scale.has_value() && (block_columns == 0 || this->format == Format::kNvfp4);
    width = values.size(-1) * (four_bits ? 2 : 1);
    wide = Rows<float>(four_bits ? global_scales : scales);
    narrow = Rows<int8_t>(four_bits ? scales : zeros);
    if (has_counts) this->counts = Indices(counts.value());
  }

  TW_INLINE bool has_zeros() const { return format == Format::kInt8WithZeros; }

  // Whether each run's codes are one aligned store.
  bool is_whole() const { return values.first().aligned && width % kRunSize == 0; }

  __device__ bool is_in_use(uint32_t row) const { return row % matrix_rows < counts[row / matrix_rows]; }

  // Without its multiplier, so that the loads need not have arrived.
  __device__ Scale given(uint32_t row) const {
    if (!given_wide) return {};
    const uint32_t matrix = row / matrix_rows;
    return {given_wide[matrix][0], given_narrow ? given_narrow[matrix][0] : 0, 0.0f};
  }

  // Returns the scale of a block with this `extent`, and stores it if `wanted`.
  template <bool kTwoSided>
  __device__ Scale scale_block(const Extent<kTwoSided>& extent, uint32_t down, uint32_t across,
                               bool wanted) const {
    const bool with_zero = kTwoSided && has_zeros();
    const Scale scale = with_zero ? wide_rule(extent) : wide_rule(extent.template as<false>());
    if (wanted) wide[down][across] = scale.wide;
    if (wanted && with_zero) narrow[down][across] = scale.narrow;
    return scale;
  }
};

// Stores as many codes of the row's run number `index` as there is room for.
template <Code kCode, bool kWhole, typename Index>
__device__ __forceinline__ void store_codes(const Row<uint8_t>& row, Index index, uint4 codes, bool wanted) {
  constexpr int kBytes = kCode == Code::kE2m1 ? kRunSize / 2 : kRunSize;
  const Index first = index * kBytes;
  if (kWhole || (row.aligned && first + kBytes <= row.width)) {
    if constexpr (kBytes == sizeof(codes)) {
      store_whole(reinterpret_cast<__half*>(row.data + first), Pack<__half>{codes}, wanted);
    } else if (wanted) {
      *reinterpret_cast<uint2*>(row.data + first) = {codes.x, codes.y};
    }
  } else if (wanted) {
#pragma unroll 1
    for (int i = 0; i < kBytes && first + i < row.width; ++i) {
      const uint32_t word = i < 8 ? (i < 4 ? codes.x : codes.y) : (i < 12 ? codes.z : codes.w);
      row[first + i] = word >> i % 4 * 8;
    }
  }
}

}  // namespace truewarp::quantization
