// A quantised cache, and how its tiles pass through the ring.
//
// Codes land in the very buffer from which the consumer will read 16-bit elements, and are widened there.
// One warp does that for each strip of 32 rows, from its last rows to its first:
//
//     landed    | codes of 32 rows | .... | scales | ................ |
//     widened   |  rows 0 to 7  |  8 to 15  |  16 to 23  |  24 to 31  |
//
// So the consumer is that of plain attention, and the bits are those of `dequantize` followed by it.
#pragma once

#include "../problem.cuh"

namespace truewarp::hopper {

enum class Coding { kInt8, kFp8, kUint4 };

// The first bytes of the rows of a tensor [pages, slots, heads, any].
struct RowBytes {
  const uint8_t* data;
  int64_t page_stride, slot_stride, head_stride;
  bool in_fours;  // Whether the elements of every four slots make one aligned run.

  TW_INLINE int64_t offset(int page, int slot, int head) const {
    return page * page_stride + slot * slot_stride + head * head_stride;
  }

  __device__ const uint8_t* at(int page, int slot, int head) const { return data + offset(page, slot, head); }
};

struct CodedCache {
  RowBytes codes, scales, zeros;
  int64_t code_stride;
  bool aligned;    // Whether the rows of codes are whole, aligned vectors.
  int unit_shift;  // They all start on multiples of 2^unit_shift bytes.
};

struct CodedProblem : Problem {
  CodedCache caches[2];
  Coding coding;
  int row_bytes;
};

constexpr int kStripRows = kWarpSize, kStrips = kTileKeys / kStripRows, kMostBoxKeys = 16;

template <int kDim>
struct Strip {
  uint8_t codes[kStripRows * kDim];
  // An asynchronous copy moves at least four bytes, so uint4's narrow scales and zeros come in the aligned
  // words that hold them. The places say at which byte each row's lies.
  uint32_t scales[kStripRows], zeros[kStripRows];
  uint8_t scale_places[kStripRows], zero_places[kStripRows];
};

// Rows of `kRowBytes` follow each other, with the copy engine's swizzle of that width.
template <int kRowBytes>
__device__ __forceinline__ uint32_t place_of_codes(uint32_t row, uint32_t vector) {
  constexpr uint32_t kVectors = kRowBytes / kVectorBytes;
  return row * kRowBytes + (vector ^ row * kRowBytes / kSwizzleBytes % kVectors) * uint32_t{kVectorBytes};
}

template <typename S>
struct CodedShared : Shared<S> {
  Barrier landed[2][S::kStages];
  // Comes in place of a tile, once no work is left.
  bool is_over[2][S::kStages];

  __device__ Strip<S::kDim>& strip(Operand operand, uint32_t stage, uint32_t index) {
    return *reinterpret_cast<Strip<S::kDim>*>(this->buffers[operand][stage] + index * kStripRows * S::kDim);
  }
};

}  // namespace truewarp::hopper
