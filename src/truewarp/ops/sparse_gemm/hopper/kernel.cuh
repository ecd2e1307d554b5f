// Hopper's sparse product. Persistent blocks walk over the output's tiles. In each, one thread keeps a ring
// of stages filled, and one or two warpgroups multiply them.
//
// A span is a chain of two instructions from zero, which is then added to an fp32 total. Its bits depend on
// neither the instruction's width nor the place in the tile.
#pragma once

#include "../product.cuh"
#include "truewarp/hopper/copies.cuh"
#include "wgmma.cuh"

namespace truewarp::sparse_gemm {

constexpr int kMmaColumns = 64;
// A stage holds a step of K: a swizzled tile of x for each span, one of codes, and the places.
constexpr int kSpans = 2, kStep = kSpans * kSpan;
constexpr int kStepMmas = kSpans * kSpanMmas, kStepWords = kStepMmas * kMmaWords;
// The copy engine sees all operands as words.
constexpr int kTileWords = hopper::kSwizzleBytes / sizeof(uint32_t);

// A tile has `kRows` rows of x. Each of its warpgroups takes `kParts` times 64 rows of weights in turn.
template <int kRows_, int kWarpgroups_, int kParts_>
struct Tile {
  static constexpr int kRows = kRows_, kWarpgroups = kWarpgroups_, kParts = kParts_;
  static constexpr int kColumns = kWarpgroups * kParts * kMmaColumns;
  static constexpr int kWarps = kWarpgroups * hopper::kWarpgroupSize / kWarpSize;
  // Two parts need the registers that a whole further warpgroup can give up.
  static constexpr bool kMovesRegisters = kParts > 1;
  static constexpr int kThreads = kWarps * kWarpSize + (kMovesRegisters ? hopper::kWarpgroupSize : kWarpSize);
  // The spans that are in the tensor cores at once. A narrow one alone would leave them waiting.
  static constexpr int kAtOnce = kRows <= 64 ? kSpans : 1;

  struct alignas(hopper::kTileAlignment) Stage {
    uint8_t codes[kColumns][hopper::kSwizzleBytes];
    uint8_t x[kSpans][kRows][hopper::kSwizzleBytes];
    uint32_t places[kColumns][kStepWords];
  };
  static constexpr int kStages = (226 << 10) / sizeof(Stage);

  struct Ring {
    Stage stages[kStages];
    hopper::Barrier full[kStages], empty[kStages];
  };
};

struct Product {
  CUtensorMap x, codes, places;
  Output out;
  int steps, stage_bytes;
  int tiles_down, tiles_across;
};

struct Corner {
  int row, column;
};

// Calls `body` with each of this block's tiles. Blocks walk down a band of tiles before they move across, so
// that those at work together find both operands in the L2 cache.
template <typename Shape, typename Body>
__device__ __forceinline__ void for_each_tile(const Product& product, Body body) {
  constexpr int kBand = 16;
#pragma unroll 1
  for (int tile = blockIdx.x; tile < product.tiles_down * product.tiles_across; tile += gridDim.x) {
    const int top = tile / product.tiles_across / kBand * kBand;
    const int height = min(kBand, product.tiles_down - top), within = tile - top * product.tiles_across;
    body(Corner{(top + within % height) * Shape::kRows, within / height * Shape::kColumns});
  }
}

template <typename Shape>
__device__ __forceinline__ void load_tiles(const Product& product, typename Shape::Ring& ring) {
  hopper::Cursor<Shape::kStages> at;
  await_inputs();
  admit_next_kernel();
  for_each_tile<Shape>(product, [&](Corner corner) {
#pragma unroll 1
    for (int step = 0; step < product.steps; ++step, at.advance()) {
      const auto load = [&](const void* target, const CUtensorMap& map, int word, int row) {
        hopper::load_box(hopper::shared_address(target), map, {word, row}, ring.full[at.stage]);
      };
      const auto& stage = ring.stages[at.stage];
      ring.empty[at.stage].wait(at.parity ^ 1);
      ring.full[at.stage].arrive_expecting(product.stage_bytes);
      load(stage.codes, product.codes, step * kTileWords, corner.column);
      load(stage.places, product.places, step * kStepWords, corner.column);
#pragma unroll
      for (int span = 0; span < kSpans; ++span)
        load(stage.x[span], product.x, (step * kSpans + span) * kTileWords, corner.row);
    }
  });
}

// Reads this lane's word for each instruction of a step, from its own row.
__device__ __forceinline__ void read_places(uint32_t (&words)[kStepMmas], const uint32_t (&row)[kStepWords]) {
  // Rows that are four apart share their banks, so each of them reads in another order.
  const int order = places_row() / 4;
  uint32_t read[kStepMmas], halfway[kStepMmas];
#pragma unroll
  for (int i = 0; i < kStepMmas; ++i) read[i] = row[(i ^ order) * kMmaWords + places_word()];
#pragma unroll
  for (int i = 0; i < kStepMmas; ++i) halfway[i] = order & 1 ? read[i ^ 1] : read[i];
#pragma unroll
  for (int i = 0; i < kStepMmas; ++i) {
    // Past an edge the copy engine gives zeros, which as places would name one column twice.
    constexpr uint32_t kFirstTwo = 0x44444444;
    words[i] = max(order & 2 ? halfway[i ^ 2] : halfway[i], kFirstTwo);
    asm volatile("" : "+r"(words[i]));
  }
}

// Sets each of `sums` to one span's, from span `first` of a stage on. `codes` and `x` describe its tiles.
template <int kAtOnce, int kCount>
__device__ __forceinline__ void multiply_spans(float (&sums)[kAtOnce][kCount], int first, uint64_t codes,
                                               const uint32_t (&places)[kStepMmas], uint64_t x) {
  constexpr int kXTileBytes = 2 * kCount * hopper::kSwizzleBytes;
  for (auto& each : sums) hopper::pin(each);
  hopper::begin_products();
#pragma unroll
  for (int within = 0; within < kSpanMmas; ++within) {
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int span = first + i, mma = span * kSpanMmas + within;
      multiply(sums[i], hopper::advance_tile(codes, mma * kMmaCodes), places[mma],
               hopper::advance_tile(x, span * kXTileBytes + within * kMmaDepth), within > 0);
    }
  }
  hopper::commit_products();
  hopper::await_products<0>();
  for (auto& each : sums) hopper::pin(each);
}

template <typename Shape>
__device__ __forceinline__ void multiply_tiles(const Product& product, typename Shape::Ring& ring, int warp) {
  constexpr int kRows = Shape::kRows, kParts = Shape::kParts, kAtOnce = Shape::kAtOnce;
  const int first = warp / 4 * kParts * kMmaColumns, own = first + warp % 4 * kWarpColumns;
  hopper::Cursor<Shape::kStages> at;
  await_inputs();
  for_each_tile<Shape>(product, [&](Corner corner) {
    Epilogue<kRows> epilogues[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      epilogues[part] = {product.out, corner.row, corner.column + own + part * kMmaColumns};
    float totals[kParts][kRows / 2] = {}, sums[kAtOnce][kRows / 2];
#pragma unroll 1
    for (int step = 0; step < product.steps; ++step, at.advance()) {
      const auto& stage = ring.stages[at.stage];
      const uint64_t x = hopper::describe_tile(hopper::shared_address(stage.x));
      ring.full[at.stage].wait(at.parity);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const uint64_t codes =
            hopper::describe_tile(hopper::shared_address(stage.codes[first + part * kMmaColumns]));
        uint32_t places[kStepMmas];
        read_places(places, stage.places[own + part * kMmaColumns + places_row()]);
#pragma unroll
        for (int span = 0; span < kSpans; span += kAtOnce) {
          multiply_spans(sums, span, codes, places, x);
          if (part == kParts - 1 && span + kAtOnce == kSpans && lane() == 0) ring.empty[at.stage].arrive();
#pragma unroll
          for (const auto& each : sums) {
#pragma unroll
            for (int i = 0; i < kRows / 2; ++i) totals[part][i] += each[i];
          }
        }
      }
    }
#pragma unroll
    for (int part = 0; part < kParts; ++part)
      epilogues[part].store(product.out, corner.row, corner.column + own + part * kMmaColumns, totals[part]);
  });
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1) linear_kernel(const __grid_constant__ Product product) {
  extern __shared__ __align__(hopper::kTileAlignment) unsigned char shared[];
  auto& ring = *reinterpret_cast<typename Shape::Ring*>(shared);
  const int warp = hopper::uniform(threadIdx.x / kWarpSize);
  if (threadIdx.x < Shape::kStages) {
    ring.full[threadIdx.x].initialize(1);
    ring.empty[threadIdx.x].initialize(Shape::kWarps);
    hopper::publish_barriers();
  } else if (threadIdx.x == Shape::kWarps * kWarpSize) {
    hopper::prefetch_map(product.codes);
    hopper::prefetch_map(product.places);
    hopper::prefetch_map(product.x);
  }
  __syncthreads();

  if (warp >= Shape::kWarps) {
    if constexpr (Shape::kMovesRegisters) hopper::shrink_registers<24>();
    if (warp == Shape::kWarps && hopper::elected()) load_tiles<Shape>(product, ring);
  } else {
    if constexpr (Shape::kMovesRegisters) hopper::grow_registers<240>();
    multiply_tiles<Shape>(product, ring, warp);
  }
}

}  // namespace truewarp::sparse_gemm
