// What the kernel is given, and which tiles a block computes.
#pragma once

#include <optional>

#include "../../gemm/hopper/schedule.cuh"
#include "../scales.h"
#include "plan.h"
#include "truewarp/cuda/groups.cuh"

namespace truewarp::scaled_gemm {

using gemm::Corner, gemm::Ring;

enum class Float { kBf16, kFp16, kFp32 };

struct Arguments {
  // Its maps take two codes for an element. They are [expert, half, row, K], and one copy moves one chunk,
  // so that zeros fill a chunk that K ends in.
  gemm::Product product;
  Scales scales;
  Recipe recipe;
  Extras extras;
  std::optional<Groups> groups;
  int depth;
  int64_t bias_stride;
  Float bias_type, out_type;

  // The output's columns from the one that a tile's row `index` of weights gives, to the edge.
  __device__ int columns_from(Corner corner, int index) const {
    const int out_width = product.plan.out_width;
    return product.out.columns - corner.column - (index >= out_width ? index - out_width : index);
  }
  // Where that row lies in an expert's weights. Past the edge it is the last of its half.
  __device__ int weight_row(Corner corner, int index) const {
    return (index >= product.plan.out_width ? 2 : 1) * product.out.columns -
           max(columns_from(corner, index), 1);
  }
};

using Kernel = void (*)(Arguments);

// Each of these has its own source file, so that they compile in parallel.
template <bool kFp8, Scaling kScaling>
Kernel find_kernel(int width);

// One warp's way through its block's tiles. The whole warp makes each call, after `await_inputs`.
class Tiles {
 public:
  __device__ explicit Tiles(const Arguments& arguments)
      : plan_(arguments.product.plan),
        dense_(arguments.product),
        experts_(arguments.groups ? std::optional(GroupWalk(*arguments.groups)) : std::nullopt),
        number_(blockIdx.x) {}

  // Moves to the first tile or the next, if there is one.
  __device__ bool advance() {
    const int number = number_;
    number_ += plan_.clusters;
    if (!experts_) {
      if (number != blockIdx.x && !dense_.advance()) return false;
      corner = dense_.corner();
      return true;
    }
    const GroupTile tile = experts_->find(number);
    corner = {min(tile.first_row, plan_.last_row), min(tile.across * plan_.out_width, plan_.last_column),
              tile.first_row, tile.end_row};
    expert = tile.expert;
    return static_cast<bool>(tile);
  }

  Corner corner;
  int expert = 0;

 private:
  const Plan& plan_;
  gemm::Walk dense_;
  std::optional<GroupWalk> experts_;
  int number_;
};

// The plan's reserve in shared memory. `Extras` describes it.
class Reserved {
 public:
  __device__ Reserved(const Arguments& arguments, unsigned char* shared)
      : extras_(arguments.extras),
        start_(shared + arguments.product.plan.barriers_offset + gemm::kBarrierBytes) {}

  __device__ hopper::Barrier& terms_full() const { return *at<hopper::Barrier>(0); }
  __device__ hopper::Barrier& terms_empty() const { return *at<hopper::Barrier>(sizeof(hopper::Barrier)); }
  __device__ float2* terms() const { return at<float2>(Extras::kTerms); }
  __device__ int* weight_sums() const { return at<int>(extras_.weight_sums); }
  __device__ float* weight_scales(int stage) const {
    return at<float>(extras_.weight_scales + stage * extras_.stage_bytes);
  }
  __device__ float* x_scales(int stage) const {
    return at<float>(extras_.x_scales + stage * extras_.stage_bytes);
  }

 private:
  template <typename T>
  __device__ T* at(int offset) const {
    return reinterpret_cast<T*>(start_ + offset);
  }

  const Extras& extras_;
  unsigned char* start_;
};

}  // namespace truewarp::scaled_gemm
