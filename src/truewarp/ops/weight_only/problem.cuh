// What both weight-only kernels are given, and the order of their sums.
//
// K is cut into steps of 256 columns, and the steps into at most four segments, by K alone. A segment is one
// chain of matrix instructions from zero, and the segments are added from left to right. So a warp may
// take them all in turn, or each go to another warp, with the same bits.
#pragma once

#include <tvm/ffi/string.h>

#include <optional>

#include "plan.h"
#include "truewarp/cuda/cluster.cuh"
#include "truewarp/cuda/groups.cuh"

namespace truewarp::weight_only {

// A decoder gives this many columns at a time, which are two matrix instructions.
constexpr int kGroup = 32;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

// The arguments of the operator in kernels.py.
struct Call {
  Tensor x, values;
  MaybeTensor scales, zeros, global_scales;
  tvm::ffi::String format;
  int64_t block_rows, block_columns;
  MaybeTensor bias, offsets;
  bool gated, fp32_out;
  Tensor out;
  MaybeTensor table;

  int64_t rows() const { return out.numel() / out.size(-1); }
};

// A native function that hands its arguments to `kMultiply` as one `Call`.
template <bool (*kMultiply)(const Call&)>
bool exported(Tensor x, Tensor values, MaybeTensor scales, MaybeTensor zeros, MaybeTensor global_scales,
              tvm::ffi::String format, int64_t block_rows, int64_t block_columns, MaybeTensor bias,
              MaybeTensor offsets, bool gated, bool fp32_out, Tensor out, MaybeTensor table) {
  return out.numel() == 0 || kMultiply({x, values, scales, zeros, global_scales, format, block_rows,
                                        block_columns, bias, offsets, gated, fp32_out, out, table});
}

// A matrix or a stack of them, of any element type. Strides are in bytes.
struct Matrices {
  const uint8_t* data = nullptr;
  int64_t expert_stride = 0, row_stride = 0, column_stride = 0;

  explicit Matrices(const MaybeTensor& maybe) {
    if (!maybe.has_value()) return;
    const Tensor tensor = maybe.value();
    const auto stride = [&](int back) {
      const bool matters = back <= tensor.ndim() && tensor.size(-back) > 1;
      return matters ? tensor.stride(-back) * (tensor.dtype().bits / 8) : 0;
    };
    data = static_cast<const uint8_t*>(tensor.data_ptr());
    expert_stride = stride(3), row_stride = stride(2), column_stride = stride(1);
  }

  __device__ const uint8_t* row(int expert, int index) const {
    return data + expert * expert_stride + index * row_stride;
  }
};

struct Weights {
  Matrices values, scales, zeros, global_scales;
  const void* table;
  int depth, row_bytes;
  // These take a row and a column to those of their scale. A whole row's repeats with a stride of 0.
  Divisor by_block_rows;
  int block_shift;

  explicit Weights(const Call& call)
      : values(call.values),
        scales(call.scales),
        zeros(call.zeros),
        global_scales(call.global_scales),
        table(call.table.has_value() ? call.table.value().data_ptr() : nullptr),
        depth(call.x.size(-1)),
        row_bytes(call.values.size(-1)),
        by_block_rows(call.block_rows ? call.block_rows : call.values.size(-2)),
        block_shift(call.block_columns ? __builtin_ctzll(call.block_columns) : 7) {}

  bool rows_start_on(int bytes) const {
    const auto starts = reinterpret_cast<uintptr_t>(values.data) | values.expert_stride | values.row_stride;
    return values.column_stride == 1 && starts % bytes == 0 && values.row_stride <= INT32_MAX;
  }
};

// A block's share of the output.
struct Tile {
  int expert, first_row, end_row, first_column;
};

// A warp's share of that: its place in the block, and its steps.
struct Share {
  int warp, crew, member, first_step, end_step;
};

template <typename T>
struct Problem {
  Weights weights;
  Segments segments;
  Plan plan;
  int rows, columns, tile_columns, tiles_down, tiles_across;
  Divisor by_members, by_packs;
  bool gated;
  float sum_scale;
  std::optional<Groups> groups;
  Row<T> bias;
  Rows<T> out;
  Rows<float> fp32_out;

  Problem(const Call& call, const Plan& plan, float sum_scale)
      : weights(call),
        segments(weights.depth),
        plan(plan),
        rows(call.rows()),
        columns(call.out.size(-1)),
        tile_columns(plan.members * kWarpRows / (call.gated ? 2 : 1)),
        tiles_down(ceil_div(rows, plan.tile_rows)),
        tiles_across(ceil_div(columns, tile_columns)),
        by_members(plan.members),
        by_packs(tile_columns / kPackSize),
        gated(call.gated),
        sum_scale(sum_scale),
        bias(Rows<T>(call.bias).first()),
        out(call.fp32_out ? Rows<T>() : Rows<T>(call.out)),
        fp32_out(call.fp32_out ? Rows<float>(call.out) : Rows<float>()) {
    if (call.offsets.has_value()) {
      groups.emplace(call.offsets.value(), rows, plan.tile_rows, tiles_across);
      tiles_down = groups->most_tiles_down();
    }
    constexpr int64_t kLimit = 1 << 30;
    if (std::max({call.rows(), call.x.size(-1), call.values.size(-2), blocks()}) > kLimit)
      TVM_FFI_THROW(ValueError) << "a product with a quantised weight has a size over 2^30";
  }

  int64_t blocks() const { return int64_t{tiles_down} * tiles_across * plan.cluster; }

  // The whole block calls this. With experts it reads the offsets, and the tile may have no rows.
  __device__ Tile tile() const {
    const unsigned index = Cluster::index();
    if (groups) {
      // If every warp read them, their few cache lines would be the limit.
      __shared__ GroupTile found;
      if (threadIdx.x < kWarpSize) {
        const GroupTile own = GroupWalk(*groups).find(index);
        if (threadIdx.x == 0) found = own;
      }
      __syncthreads();
      return {found.expert, found.first_row, found.end_row, found.across * tile_columns};
    }
    if (tiles_down == 1) return {0, 0, rows, static_cast<int>(index) * tile_columns};
    // Going down bands of tiles keeps both operands of the blocks at work in the L2 cache.
    constexpr unsigned kBand = 16;
    const unsigned top = index / tiles_across / kBand * kBand, in_band = index - top * tiles_across;
    const unsigned height = min(kBand, tiles_down - top);
    const int row = (top + in_band % height) * plan.tile_rows;
    return {0, row, min(row + plan.tile_rows, rows), static_cast<int>(in_band / height) * tile_columns};
  }

  __device__ Share share(int warp) const {
    const int crew = warp / by_members, first_step = (Cluster::rank() * plan.crews + crew) * plan.crew_steps;
    return {warp, crew, warp - crew * plan.members, first_step,
            min(first_step + plan.crew_steps, segments.total_steps)};
  }

  // A tile's weights are two runs of rows, of which each warp has eight. With a gate, the first is the
  // gate's.
  __device__ int run_distance() const { return gated ? columns : 8 * plan.members; }

  // Rows past the weight's end repeat its last. Like any past the output's edge, they are not stored.
  __device__ int weight_row(const Tile& tile, const Share& share, int run, int index) const {
    return min(tile.first_column + run * run_distance() + 8 * share.member + index, (columns << gated) - 1);
  }
};

// A decoder may give weights that are too small by a power of two, `kSumScale`, where that saves it work.
template <typename Decoder, typename = void>
constexpr float kSumScale = 1.0f;
template <typename Decoder>
constexpr float kSumScale<Decoder, std::void_t<decltype(Decoder::kSumScale)>> = Decoder::kSumScale;

template <typename Body>
bool switch_16_bits(Tensor tensor, Body&& body) {
  return tensor.dtype().code == kDLBfloat ? body(__nv_bfloat16{}) : body(__half{});
}

}  // namespace truewarp::weight_only
