// What the host tells the attention kernels, and what a block's warps tell each other.
#pragma once

#include "softmax.cuh"
#include "truewarp/hopper/copies.cuh"

namespace truewarp::hopper {

constexpr int64_t kAbsent = -1;  // In place of a row's offset.

__device__ __forceinline__ uint32_t lane() { return threadIdx.x % kWarpSize; }

// 16-bit elements as [pages, slots, heads, channels]. A packed tensor is one long page.
struct Heads {
  uint16_t* data;
  int64_t page_stride, slot_stride, head_stride, channel_stride;
  bool aligned;
  int unit_shift;  // All rows start on multiples of 2^unit_shift elements.

  TW_INLINE int64_t offset(int page, int slot, int head) const {
    return page * page_stride + slot * slot_stride + head * head_stride;
  }

  __device__ Row<uint16_t> row(int64_t offset, int dim) const {
    return {data + offset, dim, channel_stride, aligned};
  }
};

// A warp walks `kRows` rows of `heads` in vectors of 8 channels, neighbouring lanes on neighbouring vectors.
// Lane r gives row r's offset. It calls `visit(aligned, row, vector, address, exists)`.
template <int kRows, int kDim, typename Visit>
__device__ __forceinline__ void for_each_vector(const Heads& heads, int dim, int64_t own_offset,
                                                Visit visit) {
  constexpr int kVectors = kDim / kPackSize, kRowsAtOnce = kWarpSize / kVectors;
  const int vector = lane() % kVectors, channel = vector * kPackSize, first_row = lane() / kVectors;
  const uint32_t rows = __ballot_sync(kWholeWarp, own_offset != kAbsent),
                 existing = channel < dim ? rows >> first_row : 0;
  const uint64_t own_address = reinterpret_cast<uint64_t>(heads.data + max(own_offset, int64_t{0}));
  const auto step = [&](auto aligned, int skipped) {
    auto* row = reinterpret_cast<uint16_t*>(__shfl_sync(kWholeWarp, own_address, first_row + skipped));
    visit(aligned, first_row + skipped, vector,
          row + (decltype(aligned)::value ? channel : channel * heads.channel_stride),
          existing & 1u << skipped);
  };
  if (heads.aligned) {
#pragma unroll 8
    for (int skipped = 0; skipped < kRows; skipped += kRowsAtOnce) step(std::true_type{}, skipped);
  } else {
#pragma unroll 1
    for (int skipped = 0; skipped < kRows; skipped += kRowsAtOnce) step(std::false_type{}, skipped);
  }
}

// A vector or a matrix of int32 or int64, whose values are not to be trusted.
struct IndexArray {
  const char* data;
  int64_t row_bytes, column_bytes;
  bool wide;

  __device__ const char* address(int row, int column = 0) const {
    return data + row * row_bytes + column * column_bytes;
  }

  // Without a branch on the width, several of these loads can be in flight at once.
  __device__ int64_t at(int row, int column = 0) const {
    const int32_t* words = reinterpret_cast<const int32_t*>(address(row, column));
    const int32_t low = words[0], last = words[wide];
    return int64_t{wide ? last : last >> 31} << 32 | static_cast<uint32_t>(low);
  }

  __device__ int clamped(int limit, int row, int column = 0) const {
    return clamp(at(row, column), 0, limit);
  }
};

// Each is off when it is zero. Only the kernels whose shape is `kMasked` read them.
struct Masks {
  int window;
  float cap_scale;  // Scores become tanh(cap_scale * score), and the problem's scale is then the cap.
  const float* sinks;
  IndexArray ranges, parents;
};

enum Operand { kKeys, kValues };

struct Problem {
  CUtensorMap maps[2];
  Heads q, cache[2], out;
  IndexArray query_offsets, key_extents, page_table;
  int requests, tokens, kv_heads, group, dim;
  int key_capacity, page_size, last_page;  // The page size is 0 for packed keys.
  int box_keys;                            // The keys in one copy, or 0 if the copy engine cannot serve.
  Divisor by_group, by_page_size;
  bool causal;
  float scale;  // In bits.
  float* lse;

  // A request's segments are dealt out to at most `parts`. The first part takes at least `lead_tiles`.
  int parts, lead_tiles;
  float* partials;  // [parts, tokens, heads, record], where a record is the values, then a padded Summary.
  int record;
  int* parts_used;   // [tokens]
  uint32_t* ticket;  // Counts the items handed out. Without it, blocks take them in turn.
  Masks masks;

  __device__ int heads() const { return kv_heads * group; }

  __device__ float* partial(int part, int token, int head) const {
    return partials + ((int64_t{part} * tokens + token) * heads() + head) * record;
  }
};

// One item of work: a tile of one request's query rows, one KV head, and a run of key tiles.
//
// The rows are the (token, head) pairs that read the KV head, so even a single decoded token shares each
// key among its whole group:
//
//     row    0    1    2    3    4    5   ...      with a group of 3
//     token  0    0    0    1    1    1
//     head   0    1    2    0    1    2
struct Work {
  int request, kv_head;
  int first_token, first_row, rows;  // `rows` counts all the request's, and is 0 when no work is left.
  int first_key, keys;
  int history;  // The keys that the request's first token sees.
  int first_tile, end_tile;
  int first_masked_tile, first_gathered_tile;
  int part, parts;
};

struct alignas(8) KeyRange {
  int start, end;
};

// See mask.cuh.
template <int kRows>
struct MaskedWork : Work {
  int first_clear_tile;  // The tiles before it are masked, as are those from `first_masked_tile` on.
  int first_tail_tile, first_node, nodes;
  KeyRange ranges[kRows];
};

template <typename S>
using WorkOf = std::conditional_t<S::kMasked, MaskedWork<S::kRows>, Work>;

struct Query {
  bool exists;
  int token, head;
};

__device__ __forceinline__ Query query_at(const Problem& problem, const Work& work, uint32_t row) {
  return {row < work.rows, static_cast<int>(work.first_token + row / problem.by_group),
          static_cast<int>(work.kv_head * problem.group + row % problem.by_group)};
}

__device__ __forceinline__ int keys_seen(const Problem& problem, const Work& work, uint32_t row) {
  return max(work.history + min(static_cast<int>(row / problem.by_group), work.keys - work.history), 0);
}

// How a block is laid out. A wide one has two consumer warpgroups of 64 rows. A narrow one, for decode, has
// one and uses only the first 8 of each warp's 16 rows, which halves the time of its softmax.
template <int kPaddedDim, bool kIsWide, bool kIsMasked = false>
struct Shape {
  static constexpr int kDim = kPaddedDim;
  static constexpr bool kWide = kIsWide, kMasked = kIsMasked;
  static constexpr int kConsumerWarps = kWide ? 8 : 4;
  static constexpr int kThreads = kWarpgroupSize + kConsumerWarps * kWarpSize;
  static constexpr int kLaneRows = kWide ? 2 : 1, kWarpRows = 8 * kLaneRows,
                       kRows = kConsumerWarps * kWarpRows;
  static constexpr int kStages = kWide && kDim > 64 ? 2 : 3;
};

constexpr int kProducerWarps = kWarpgroupSize / kWarpSize;

// Heads are stored in bands of 8 rows. A band is a swizzled slab of 8 rows by 64 channels, and then the next.
constexpr int kSlabChannels = kSwizzleBytes / sizeof(uint16_t), kSlabVectors = kSwizzleBytes / kVectorBytes;
constexpr int kSlabBytes = 8 * kSwizzleBytes;

template <int kDim>
constexpr int kBandBytes = kDim / kSlabChannels * kSlabBytes;

template <int kDim>
__device__ __forceinline__ uint32_t place_in_tile(uint32_t row, uint32_t vector) {
  return row / 8 * kBandBytes<kDim> + vector / kSlabVectors * kSlabBytes +
         swizzled(row % 8, vector % kSlabVectors);
}

template <typename S>
struct Shared {
  uint16_t buffers[2][S::kStages][kTileKeys * S::kDim];
  uint16_t queries[S::kRows * S::kDim];
  // The values of the segments folded so far, for which no registers are left. Later, the output's way out.
  float4 folded[S::kConsumerWarps][S::kWarpRows * S::kDim / 4];
  // An item comes with its queries, and stays readable while the next one is prepared.
  WorkOf<S> work[2];
  // A thread that reads or writes what a barrier guards arrives there itself, so that racecheck can follow.
  Barrier full[2][S::kStages], empty[2][S::kStages], queries_full, queries_empty, work_found, work_wanted;
};

}  // namespace truewarp::hopper
