// Numbers the tiles of a grouped product, whose rows are sorted by expert. Only the device knows how many
// rows each expert has, so every warp that needs a tile works it out from the offsets.
//
// Expert e owns rows offsets[e] to offsets[e + 1]. An offset counts as at least 0, at least every offset
// before it, and at most the number of rows. So whatever they hold, no row is out of bounds or owned twice.
#pragma once

#include "truewarp/cuda/reduce.cuh"
#include "truewarp/tensors.h"

namespace truewarp {

struct Groups {
  // `offsets` is contiguous int32. A tile has up to `tile_rows` rows, and `tiles_across` span the output.
  Groups(Tensor offsets, int64_t rows, int tile_rows, int64_t tiles_across)
      : offsets(static_cast<const int32_t*>(offsets.data_ptr())),
        experts(offsets.size(0) - 1),
        rows(rows),
        tile_rows(tile_rows),
        tiles_across(tiles_across),
        by_tile_rows(tile_rows),
        by_tiles_across(tiles_across) {
    constexpr int64_t kLimit = 1 << 30;
    if (rows > kLimit || most_tiles() > kLimit)
      TVM_FFI_THROW(ValueError) << "a grouped product of " << rows << " rows is too large for one launch";
  }

  // Each expert that has rows may end in a tile of only one.
  int64_t most_tiles_down() const {
    const int64_t busy = experts < rows ? experts : rows;
    return busy + (rows - busy) / tile_rows;
  }
  int64_t most_tiles() const { return most_tiles_down() * tiles_across; }

  const int32_t* offsets;
  int experts, rows, tile_rows, tiles_across;
  Divisor by_tile_rows, by_tiles_across;
};

// Rows `first_row` to `end_row` of the output, in the tile that is number `across` from the left.
struct GroupTile {
  int expert, first_row, end_row, across;

  // False past the last tile.
  __device__ explicit operator bool() const { return first_row < end_row; }
};

// Tiles are numbered expert by expert, and within one down bands of rows, so that those at work together
// share both operands in the L2 cache. A whole warp makes each call, and all its lanes get the result.
class GroupWalk {
 public:
  __device__ explicit GroupWalk(const Groups& groups) : groups_(groups) { read_window(0, 0); }

  // `tile` may not be less than in the call before.
  __device__ GroupTile find(int tile) {
    const int down = tile / groups_.by_tiles_across;
    while (down >= window_end_) {
      if (first_expert_ + kWindow >= groups_.experts) return {};
      first_expert_ += kWindow;
      read_window(greatest(bounds_[kPerLane]), window_end_);
    }
    // All four grow with the expert, so the owner's are the greatest of any expert that starts in time.
    int expert = 0, first_row = 0, end_row = 0, first_down = 0;
#pragma unroll
    for (int i = 0, before = tiles_before_; i < kPerLane; before += tiles_down(i++)) {
      if (before > down) break;
      expert = first_expert_ + lane() * kPerLane + i;
      first_row = bounds_[i];
      end_row = bounds_[i + 1];
      first_down = before;
    }
    return within(greatest(expert), greatest(first_row), greatest(end_row),
                  tile - greatest(first_down) * groups_.tiles_across);
  }

 private:
  // The warp holds the offsets of a window of experts.
  static constexpr int kPerLane = 4, kWindow = kPerLane * kWarpSize;
  static constexpr int kBand = 16;

  static __device__ int lane() { return threadIdx.x % kWarpSize; }

  static __device__ int greatest(int value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    return __reduce_max_sync(kWholeWarp, value);
#else
    return warp_reduce(value, [](int a, int b) { return max(a, b); });
#endif
  }

  // Combines `start` with the values of all lanes before this one.
  template <typename Combine>
  static __device__ int scan(int start, int value, Combine combine) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
      if (lane() >= distance) value = combine(earlier, value);
    }
    value = __shfl_up_sync(kWholeWarp, value, 1);
    return lane() == 0 ? start : combine(start, value);
  }

  __device__ int tiles_in(int rows) const { return (rows + groups_.tile_rows - 1) / groups_.by_tile_rows; }
  __device__ int tiles_down(int i) const { return tiles_in(bounds_[i + 1] - bounds_[i]); }

  __device__ void read_window(int first_row, int first_down) {
    // Volatile, so that a walk made before `await_inputs`, to guide a prefetch, leaves nothing stale in L1.
    const volatile int32_t* offsets = groups_.offsets;
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i)
      bounds_[i] = offsets[min(first_expert_ + lane() * kPerLane + i, groups_.experts)];
#pragma unroll
    for (int i = 1; i <= kPerLane; ++i) bounds_[i] = max(bounds_[i - 1], bounds_[i]);
    const int least = scan(first_row, bounds_[kPerLane], [](int a, int b) { return max(a, b); });
    int tiles = 0;
#pragma unroll
    for (int i = 0; i <= kPerLane; ++i) {
      bounds_[i] = min(max(bounds_[i], least), groups_.rows);
      if (i > 0) tiles += tiles_down(i - 1);
    }
    tiles_before_ = scan(first_down, tiles, Sum{});
    window_end_ = greatest(tiles_before_ + tiles);
  }

  // Tile number `tile` of the expert that owns these rows.
  __device__ GroupTile within(int expert, int first_row, int end_row, int tile) const {
    const int top = tile / groups_.by_tiles_across / kBand * kBand;
    const unsigned height = min(kBand, tiles_in(end_row - first_row) - top);
    const unsigned in_band = tile - top * groups_.tiles_across;
    const int row = first_row + (top + in_band % height) * groups_.tile_rows;
    return {expert, row, min(row + groups_.tile_rows, end_row), static_cast<int>(in_band / height)};
  }

  const Groups& groups_;
  int first_expert_ = 0;
  // This lane's experts' offsets. Tiles are counted in one column: those before them, and to the window's
  // end.
  int bounds_[kPerLane + 1], tiles_before_, window_end_;
};

}  // namespace truewarp
