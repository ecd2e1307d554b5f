// Where a request's keys are cut. This shows in the bits, so it depends on nothing but their positions.
//
// A block takes a segment tile after tile, so short ones spread a short decode over the GPU. But a fold moves
// as many bytes as three or four tiles do. Hence 512 keys up to position 4096, and then 1024.
#pragma once

namespace truewarp::hopper::latent {

constexpr int kTileKeys = 64;
constexpr int kShortTiles = 8, kLongTiles = 16, kShortSegments = 8,
              kEarlyTiles = kShortSegments * kShortTiles;

__device__ __forceinline__ int tiles_for(int keys) { return (keys + kTileKeys - 1) / kTileKeys; }

__device__ __forceinline__ int segment_count(uint32_t tiles) {
  const uint32_t early = min(tiles, kEarlyTiles);
  return (early + kShortTiles - 1) / kShortTiles + (tiles - early + kLongTiles - 1) / kLongTiles;
}

__device__ __forceinline__ int segment_start(int segment) {
  return segment * kLongTiles - min(segment, kShortSegments) * (kLongTiles - kShortTiles);
}

__device__ __forceinline__ int segment_end(int first_tile) {
  return first_tile + (first_tile < kEarlyTiles ? kShortTiles : kLongTiles);
}

}  // namespace truewarp::hopper::latent
