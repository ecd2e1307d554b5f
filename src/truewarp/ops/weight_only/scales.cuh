// Scales and zeros that lie apart from the codes, with any strides. They come straight from global memory, a
// step before they are needed. Four lanes share two rows, so each fetches those of half a step of one row.
#pragma once

#include "problem.cuh"

namespace truewarp::weight_only {

enum class Zeros { kNever, kOptional, kAlways };

// A lane's part of a step has `kCount` places for a scale. `Bits` is an unsigned type of a scale's size.
template <typename Bits, Zeros kZeros, int kPlaces = 4>
class RowScales {
 public:
  static constexpr int kCount = kPlaces;

  __device__ RowScales(const Weights& weights, int expert, int row, int step)
      : weights_(weights),
        columns_left_(weights.depth - step * kStep - threadIdx.x % 2 * kColumns),
        scales_(first_of(weights.scales, expert, row)),
        zeros_(first_of(weights.zeros, expert, row)) {}

  // Of a row's two lanes, one asks for the start of the next `steps`, and the other for their end.
  __device__ void prefetch(int steps) const {
    if (columns_left_ <= 0) return;
    const int index = threadIdx.x % 2 * min((steps - 1) * kStep, columns_left_ - 1) >> weights_.block_shift;
    prefetch_sector(scales_ + index * weights_.scales.column_stride);
    if (has_zeros()) prefetch_sector(zeros_ + index * weights_.zeros.column_stride);
  }

  // Moves on by a step. Past the row's end, the last scales stay.
  __device__ __forceinline__ void fetch() {
    fetch_place(0, 0);
    if (group() < kColumns) {
      fetch_place(kCount / 2, kColumns / 2 >> weights_.block_shift);
      if (group() < kColumns / 2) {
#pragma unroll
        for (int place = 1; place < kCount; ++place) {
          if (place != kCount / 2) fetch_place(place, place);
        }
      }
    }
    const int groups = kStep >> weights_.block_shift;
    scales_ += groups * weights_.scales.column_stride;
    if (kZeros != Zeros::kNever) zeros_ += groups * weights_.zeros.column_stride;
    columns_left_ -= kStep;
  }

  // Fills `terms` with `make(scale, zero)` for each place, given the bits of both.
  template <typename Term, typename Make>
  __device__ __forceinline__ void convert(Term (&terms)[kCount], Make make) const {
#pragma unroll
    for (int place = 0; place < kCount; ++place) {
      terms[place] = make(scale_bits_[place], zero_bits_[place]);
      const int start = place & (place - 1);
      if (place > 0 && group() > (place - start) * kColumns / kCount) terms[place] = terms[start];
      // Done here, it frees the registers that the next fetch fills.
      asm volatile("" ::"r"(reinterpret_cast<const uint32_t&>(terms[place])));
    }
  }

  // Of the terms that the lanes of the upper or the lower row hold, returns number `index` of the step.
  template <typename Term>
  static __device__ __forceinline__ Term share(const Term (&terms)[kCount], int half, int index) {
    return __shfl_sync(kWholeWarp, terms[index % kCount], 2 * half + index / kCount, 4);
  }

 private:
  static constexpr int kColumns = kStep / 2;

  __device__ bool has_zeros() const {
    return kZeros == Zeros::kAlways || (kZeros == Zeros::kOptional && weights_.zeros.data);
  }
  __device__ int group() const { return kCount > 4 ? kColumns / kCount : 1 << weights_.block_shift; }

  __device__ const uint8_t* first_of(const Matrices& matrices, int expert, int row) const {
    const int index = (weights_.depth - columns_left_) >> weights_.block_shift;
    return matrices.row(expert, row / weights_.by_block_rows) + index * matrices.column_stride;
  }

  __device__ __forceinline__ void fetch_place(int place, int index) {
    if (place * kColumns / kCount >= columns_left_) return;
    scale_bits_[place] = *reinterpret_cast<const Bits*>(scales_ + index * weights_.scales.column_stride);
    if (has_zeros()) zero_bits_[place] = zeros_[index * weights_.zeros.column_stride];
  }

  const Weights& weights_;
  int columns_left_;
  const uint8_t *scales_, *zeros_;
  uint32_t scale_bits_[kCount] = {}, zero_bits_[kCount] = {};
};

}  // namespace truewarp::weight_only
