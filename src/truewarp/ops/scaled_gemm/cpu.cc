// The 8-bit product. Each lane of a vector is one column of the output, and sums its products in order.
//
// Codes are widened to fp32, which holds every product and every run of 128 int8 products exactly.
#include "scales.h"
#include "truewarp/cpu/memory.h"
#include "truewarp/cpu/threads.h"

namespace truewarp::scaled_gemm {
namespace {

constexpr int kTileRows = 8, kBlockRows = 64;
constexpr int kVectorCodes = sizeof(Words);

// Widens byte `index` of each lane.
TW_INLINE Floats widen_codes(Words words, int index, bool fp8) {
  const Words top = words << (24 - 8 * index);
  if (!fp8) return __builtin_convertvector(bits_as<Ints>(top) >> 24, Floats);
  // The exponent's bias grows by 120. A subnormal is read with a leading one, which is then subtracted.
  const Words size = top >> 24 & 0x7fu, normal = (size << 20) + (120u << 23);
  const Words subnormal = bits_as<Words>(bits_as<Floats>(normal + (1u << 23)) - 0x1p-6f);
  const Words widened = size == 0x7fu ? Words{} + 0x7fc00000u : size < 8u ? subnormal : normal;
  return bits_as<Floats>(widened | (top & 0x80000000u));
}

// The codes from `k` on, four to a lane, and zeros past the end of the row.
TW_INLINE Words read_codes(const Row<const uint8_t>& row, int64_t k) {
  if (row.step == 1 && k + kVectorCodes <= row.width) return read<Words>(row.data + k);
  uint8_t codes[kVectorCodes] = {};
  for (int64_t i = 0; i < std::min<int64_t>(kVectorCodes, row.width - k); ++i) codes[i] = row[k + i];
  return read<Words>(codes);
}

struct Operands {
  RowArray<const uint8_t, 1> x;
  RowArray<const uint8_t, 2> weight;
  Scales scales;
  int64_t columns, depth, span;
  bool fp8;
};

// One thread's part of a product: it holds some rows of x and a vector of columns, both widened.
class Multiplier {
 public:
  Multiplier(const Operands& operands, int expert)
      : operands_(operands),
        expert_(expert),
        padded_(round_up(operands.depth, kVectorCodes)),
        x_(kBlockRows * padded_),
        weights_(kLanes * padded_),
        weight_scales_(kLanes * ceil_div(operands.depth, operands.span)) {}

  void take_rows(int64_t first, int64_t count) {
    first_row_ = first;
    const Blocks<int8_t>& zeros = operands_.scales.zeros;
    for (int64_t row = 0; row < count; ++row) {
      const Row<const uint8_t> codes = operands_.x.row(first + row);
      for (int64_t k = 0; k < operands_.depth; k += kLanes) {
        Words words = {};
        for (int lane = 0; lane < std::min<int64_t>(kLanes, operands_.depth - k); ++lane)
          words[lane] = codes[k + lane];
        const float zero = zeros ? zeros.at(0, first + row, k) : 0;
        store(&x_[row * padded_ + k], widen_codes(words, 0, operands_.fp8) - zero);
      }
    }
  }

  // A vector that overhangs the last column repeats it, and those sums are never stored.
  void take_columns(int64_t first) {
    const auto column = [&](int lane) { return std::min(first + lane, operands_.columns - 1); };
    for (int64_t k = 0; k < padded_; k += kVectorCodes) {
      Floats square[kLanes];
      for (int lane = 0; lane < kLanes; ++lane)
        square[lane] = bits_as<Floats>(read_codes(operands_.weight.row(expert_, column(lane)), k));
      transpose(square);
      for (int i = 0; i < kVectorCodes; ++i)
        store(&weights_[(k + i) * kLanes], widen_codes(bits_as<Words>(square[i / 4]), i % 4, operands_.fp8));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int64_t span = 0; span * operands_.span < operands_.depth; ++span) {
        weight_scales_[span * kLanes + lane] =
            operands_.scales.weight.at(expert_, column(lane), span * operands_.span);
      }
    }
  }

  // Leaves all but the bias done in `totals`, for the rows from `first` of those taken.
  template <int kRows>
  void multiply(int64_t first, Floats* totals) const {
    const Scales& scales = operands_.scales;
    const bool by_spans = operands_.fp8 || scales.x.has_groups() || scales.weight.has_groups();
    Ints exact[kRows] = {};
    std::fill_n(totals, kRows, Floats{});
    for (int64_t span = 0, start = 0; start < operands_.depth; ++span, start += operands_.span) {
      Floats sums[kRows] = {};
      for (int64_t k = start; k < std::min(start + operands_.span, operands_.depth); ++k) {
        const Floats weights = load(&weights_[k * kLanes]);
        TW_UNROLL for (int row = 0; row < kRows; ++row) {
          sums[row] = multiply_add(splat(x_[(first + row) * padded_ + k]), weights, sums[row]);
        }
      }
      const Floats by_weight = scales.weight.has_groups() ? load(&weight_scales_[span * kLanes]) : splat(1);
      TW_UNROLL for (int row = 0; row < kRows; ++row) {
        const float by_x = scales.x.has_groups() ? scales.x.at(0, first_row_ + first + row, start) : 1;
        if (by_spans) {
          totals[row] = multiply_add(sums[row], by_x * by_weight, totals[row]);
        } else {
          exact[row] += __builtin_convertvector(sums[row], Ints);
        }
      }
    }
    for (int row = 0; row < kRows; ++row) {
      if (!by_spans) totals[row] = __builtin_convertvector(exact[row], Floats);
      if (!scales.x.has_groups()) totals[row] *= scales.x.at(0, first_row_ + first + row, 0);
      if (!scales.weight.has_groups()) totals[row] *= load(weight_scales_.data());
    }
  }

 private:
  const Operands& operands_;
  const int expert_;
  const int64_t padded_;
  const Scratch x_, weights_, weight_scales_;
  int64_t first_row_ = 0;
};

// Calls `store_block(top, rows, column, totals)` for each block of the rows from `first` to `end`.
template <typename Store>
void multiply_rows(const Operands& operands, int expert, int64_t first, int64_t end,
                   const Store& store_block) {
  const int64_t across = ceil_div(operands.columns, kLanes),
                blocks = ceil_div(end - first, kBlockRows) * across;
  if (blocks == 0) return;
  const double block_work = (1.0 * operands.depth) * (kLanes + std::min<int64_t>(end - first, kBlockRows));
  parallel_ranges(blocks, block_work, [&](int64_t first_block, int64_t end_block) {
    Multiplier multiplier(operands, expert);
    for (int64_t block = first_block; block < end_block; ++block) {
      const int64_t top = first + block / across * kBlockRows, column = block % across * kLanes;
      const int64_t rows = std::min<int64_t>(kBlockRows, end - top);
      if (block == first_block || column == 0) multiplier.take_rows(top, rows);
      multiplier.take_columns(column);
      Floats totals[kBlockRows];
      for (int64_t row = 0; row < rows; row += kTileRows) {
        switch_count<kTileRows>(rows - row,
                                [&](auto count) { multiplier.multiply<count>(row, totals + row); });
      }
      store_block(top, rows, column, totals);
    }
  });
}

void scaled_linear(Tensor x, Tensor x_scales, MaybeTensor x_zeros, Tensor weight, Tensor weight_scales,
                   MaybeTensor bias, MaybeTensor offsets, int x_group, int weight_rows, int weight_group,
                   Tensor out) {
  const int span = span_of(is_fp8(x), x_group, weight_group);
  const Operands operands{RowArray<const uint8_t, 1>(x),
                          RowArray<const uint8_t, 2>(weight),
                          {x_scales, x_zeros, weight_scales, x_group, weight_rows, weight_group},
                          out.size(1),
                          x.size(1),
                          span ? span : kLongestSpan,
                          is_fp8(x)};
  const auto store_block = [&](int64_t top, int64_t rows, int64_t column, const Floats* totals) {
    Floats addend = {};
    if (bias.has_value()) {
      switch_float(bias.value(), [&](auto element) {
        addend = load(RowArray<const decltype(element), 1>(bias).first(), column);
      });
    }
    switch_float(out, [&](auto element) {
      const RowArray<decltype(element), 1> target(out);
      for (int64_t row = 0; row < rows; ++row) store(target.row(top + row), column, totals[row] + addend);
    });
  };
  if (!offsets.has_value()) return multiply_rows(operands, 0, 0, out.size(0), store_block);

  const Indices bounds(offsets.value());
  int64_t first = clamp(bounds[0], 0, out.size(0));
  for (int expert = 0; expert < weight.size(0); ++expert) {
    const int64_t end = clamp(bounds[expert + 1], first, out.size(0));
    multiply_rows(operands, expert, first, end, store_block);
    first = end;
  }
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(scaled_linear, scaled_linear);

}  // namespace truewarp::scaled_gemm
