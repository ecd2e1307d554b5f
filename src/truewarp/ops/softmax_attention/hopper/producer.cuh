// The warps that feed a block: one brings keys, one values, and two find work and bring its queries.
#pragma once

#include "work_list.cuh"

namespace truewarp::hopper {

constexpr int kQueryWarps = 2;

// Fills 32 rows of a tile from rows of any layout, or with zeros. Each lane gives one row's offset.
template <int kDim>
__device__ __forceinline__ void gather(uint16_t* rows, const Heads& heads, int dim, int64_t own_offset) {
  for_each_vector<kWarpSize, kDim>(
      heads, dim, own_offset, [&](auto aligned, int row, int vector, const uint16_t* source, bool exists) {
        const uint32_t place = place_in_tile<kDim>(row, vector);
        if constexpr (aligned) {
          copy_vector(shared_address(rows) + place, source, exists);
        } else {
#pragma unroll 1
          for (int i = 0; i < kPackSize; ++i)
            rows[place / sizeof(uint16_t) + i] = exists ? source[i * heads.channel_stride] : 0;
        }
      });
}

__device__ __forceinline__ void end_gather(Barrier& full) {
  full.expect_vectors();
  full.arrive();
}

// Both of the query warps run this, and the first also finds the work.
template <typename S>
__device__ __forceinline__ void bring_queries(const Problem& problem, Shared<S>& shared, int warp) {
  WorkList<S> list;
  for (uint32_t count = 0;; ++count) {
    Work& work = shared.work[count % 2];
    if (warp == 0) {
      shared.work_wanted.wait(count % 2 ^ 1);
      shared.queries_empty.wait(count % 2 ^ 1);
      list.next(problem, count == 0, work);
      shared.work_found.arrive();
    }
    shared.work_found.wait(count % 2);
    const bool is_over = uniform(work.rows) == 0;
#pragma unroll 1
    for (int first = warp * kWarpSize; first < S::kRows && !is_over; first += kQueryWarps * kWarpSize) {
      const Query query = query_at(problem, work, work.first_row + first + lane());
      const int64_t offset = query.exists ? problem.q.offset(0, query.token, query.head) : kAbsent;
      gather<S::kDim>(shared.queries + first * S::kDim, problem.q, problem.dim, offset);
    }
    end_gather(shared.queries_full);
    if (is_over) return;
  }
}

// A warp that brings keys or values calls `load(work, tile, is_gathered)` on every tile of its block's items.
template <typename S, typename Load>
__device__ __forceinline__ void for_each_tile(Shared<S>& shared, Load load) {
  // Asked for this many tiles before the end, the next item is ready in time, and not claimed too soon.
  constexpr int kNoticeTiles = 3;
  for (uint32_t count = 0;; ++count) {
    shared.work_found.wait(count % 2);
    const Work& work = shared.work[count % 2];
    if (uniform(work.rows) == 0) return;
    const int first = uniform(work.first_tile), end = uniform(work.end_tile);
    const int first_gathered = uniform(work.first_gathered_tile);
    if (first >= end) shared.work_wanted.arrive();
#pragma unroll 1
    for (int tile = first; tile < end; ++tile) {
      load(work, tile, tile >= first_gathered);
      if (tile == max(first, end - kNoticeTiles)) shared.work_wanted.arrive();
    }
  }
}

// Brings either the keys or the values, a tile at a time.
template <typename S>
class TileLoader {
 public:
  __device__ TileLoader(const Problem& problem, Shared<S>& shared, Operand operand)
      : problem_(problem),
        source_(problem.cache[operand]),
        map_(problem.maps[operand]),
        shared_(shared),
        operand_(operand) {}

  __device__ void run() {
    for_each_tile<S>(shared_, [&](const Work& work, int tile, bool is_gathered) {
      is_gathered ? gather_tile(work, tile) : copy_tile(work, tile);
      cursor_.advance();
    });
  }

 private:
  __device__ int64_t offset_of(const Work& work, uint32_t key) const {
    if (!problem_.page_size) return source_.offset(0, work.first_key + key, work.kv_head);
    const int page =
        problem_.page_table.clamped(problem_.last_page, work.request, key / problem_.by_page_size);
    return source_.offset(page, key % problem_.by_page_size, work.kv_head);
  }

  __device__ uint16_t* await_room() {
    shared_.empty[operand_][cursor_.stage].wait(cursor_.parity ^ 1);
    return shared_.buffers[operand_][cursor_.stage];
  }

  // Lane b looks up box b.
  __device__ void copy_tile(const Work& work, int tile) {
    const int own =
        offset_of(work, tile * kTileKeys + lane() * problem_.box_keys % kTileKeys) >> source_.unit_shift;
    const uint32_t buffer = shared_address(await_room());
    Barrier& full = shared_.full[operand_][cursor_.stage];
    full.arrive_expecting(kTileKeys * S::kDim * sizeof(uint16_t) / kWarpSize);
#pragma unroll 1
    for (int box = 0, key = 0; key < kTileKeys; ++box, key += problem_.box_keys) {
      const int at = __shfl_sync(kWholeWarp, own, box);
      if (elected())
        load_box(buffer + key * S::kDim * sizeof(uint16_t), map_, at, full,
                 S::kWide ? Reuse::kUsual : Reuse::kNever);
    }
  }

  // Serves layouts that the copy engine cannot, and a request's last tile: what follows its keys may be
  // NaN, which a weight of zero would not cancel.
  __device__ void gather_tile(const Work& work, int tile) {
    const KeyRange rows = rows_to_gather<S>(problem_, work, tile);
    const auto own_offset = [&](int first) {
      const uint32_t key = stored_key<S>(problem_, work, tile, first + lane());
      return key < work.keys && first < rows.end ? offset_of(work, key) : kAbsent;
    };
    int64_t offset = own_offset(rows.start);
    uint16_t* buffer = await_room();
#pragma unroll 1
    for (int first = rows.start; first < rows.end; first += kWarpSize) {
      gather<S::kDim>(buffer + first * S::kDim, source_, problem_.dim, offset);
      offset = own_offset(first + kWarpSize);
    }
    end_gather(shared_.full[operand_][cursor_.stage]);
  }

  const Problem& problem_;
  const Heads& source_;
  const CUtensorMap& map_;
  Shared<S>& shared_;
  const Operand operand_;
  Cursor<S::kStages> cursor_;
};

}  // namespace truewarp::hopper
