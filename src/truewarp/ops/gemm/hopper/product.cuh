// What the GEMM kernel is given. Whatever the host can work out is here, to keep the kernel's start short.
#pragma once

#include "plan.h"
#include "truewarp/hopper/copies.cuh"

namespace truewarp::gemm {

// Clusters walk down a band of `height` areas before they move across. The last band may be lower.
struct Bands {
  int height;
  Divisor by_areas, by_height, by_last_height;
};

// The start of each row of weights, which is fetched into the L2 cache while the kernel before still runs.
struct Prefetch {
  const char* weights;
  int64_t row_stride;
  int row_bytes;
};

struct Output {
  void* data;
  int64_t row_stride;
  int rows, columns;
  bool is_fp32;
};

struct Product {
  Plan plan;
  Bands bands;
  Prefetch prefetch;
  const void* bias;
  Output out;
  // The operands as [chunk, half, row, 64 elements], so that one copy fills a stage.
  CUtensorMap x, weight;
  // Set only if the plan has rooms.
  CUtensorMap out_slices;
};

using Kernel = void (*)(Product);

// Each dtype has its own source file, so that they compile in parallel.
Kernel bf16_kernel(StageShape shape);
Kernel fp16_kernel(StageShape shape);

}  // namespace truewarp::gemm
