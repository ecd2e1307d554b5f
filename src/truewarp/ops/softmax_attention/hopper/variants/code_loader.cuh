// The warps that bring a quantised cache's keys, or its values, as they are stored.
#pragma once

#include "../producer.cuh"
#include "codes.cuh"
#include "truewarp/cuda/shares.cuh"

namespace truewarp::hopper {

// Starts a copy of `kBytes` aligned bytes, of which those past the first `read` become zeros.
template <int kBytes>
__device__ __forceinline__ void copy_bytes(void* target, const void* source, uint32_t read = kBytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(target)), "l"(source),
               "n"(kBytes), "r"(read)
               : "memory");
}

// Holds the phase open until that many more bytes have landed. It is no arrival.
__device__ __forceinline__ void expect_bytes(Barrier& barrier, uint32_t bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier.address()), "r"(bytes)
               : "memory");
}

template <typename S>
class CodeLoader {
 public:
  __device__ CodeLoader(const CodedProblem& problem, CodedShared<S>& shared, Operand operand)
      : problem_(problem), cache_(problem.caches[operand]), shared_(shared), operand_(operand) {}

  __device__ void run() {
    problem_.coding == Coding::kUint4 ? load_tiles<S::kDim / 2>() : load_tiles<S::kDim>();
    await_room(true);
    landed().arrive();
  }

 private:
  static constexpr int kOwnKeys = kTileKeys / kWarpSize;

  struct Key {
    bool exists;
    int page, slot, head;
  };

  template <int kRowBytes>
  __device__ void load_tiles() {
    for_each_tile<S>(shared_, [&](const Work& work, int tile, bool is_gathered) {
      is_gathered ? gather_tile<kRowBytes>(work, tile) : copy_tile<kRowBytes>(work, tile);
      end_gather(landed());
      cursor_.advance();
    });
  }

  __device__ Barrier& landed() const { return shared_.landed[operand_][cursor_.stage]; }
  __device__ Strip<S::kDim>& strip(uint32_t index) const {
    return shared_.strip(operand_, cursor_.stage, index);
  }

  __device__ void await_room(bool is_over) {
    shared_.empty[operand_][cursor_.stage].wait(cursor_.parity ^ 1);
    if (lane() == 0) shared_.is_over[operand_][cursor_.stage] = is_over;
  }

  __device__ Key find(const Work& work, uint32_t key) const {
    const uint32_t kept = min(key, work.keys - 1);
    return {key == kept,
            problem_.page_table.clamped(problem_.last_page, work.request, kept / problem_.by_page_size),
            static_cast<int>(kept % problem_.by_page_size), work.kv_head};
  }

  // Each lane looks up four neighbouring keys, which share a box and so a page.
  template <int kRowBytes>
  __device__ void copy_tile(const Work& work, int tile) {
    const uint32_t first = lane() * kOwnKeys;
    const auto look_up = [&](int tile) {
      const uint32_t key = min(tile * kTileKeys + first, work.keys - 1);
      const IndexArray& table = problem_.page_table;
      return StoredIndex(table.address(work.request, key / problem_.by_page_size), !table.wide).load();
    };
    if (tile == work.first_tile) next_page_ = look_up(tile);
    const Key key = {true, static_cast<int>(clamp(next_page_.value(), 0, problem_.last_page)),
                     static_cast<int>((tile * kTileKeys + first) % problem_.by_page_size), work.kv_head};
    // Loads return in order, so after this tile's scales the next lookup would take a whole trip to memory.
    next_page_ = look_up(tile + 1);
    const int own = cache_.codes.offset(key.page, key.slot, key.head) >> cache_.unit_shift;
    await_room(false);
    problem_.box_keys == 8 ? copy_boxes<kRowBytes, 8>(own) : copy_boxes<kRowBytes, kMostBoxKeys>(own);
    copy_scales<kRowBytes, kOwnKeys>(strip(first / kStripRows), first % kStripRows, key);
  }

  // A tile is due twice as often as a plain one, and a rolled loop of dependent steps would not keep up.
  template <int kRowBytes, int kBoxKeys>
  __device__ void copy_boxes(int own) const {
    constexpr int kBatch = 8;
    if (elected()) expect_bytes(landed(), kTileKeys * kRowBytes);
#pragma unroll 1
    for (int first = 0; first < kTileKeys; first += kBatch * kBoxKeys) {
      int at[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        at[i] = __shfl_sync(kWholeWarp, own, (first + i * kBoxKeys) / kOwnKeys);
      if (elected()) {
#pragma unroll
        for (int i = 0, row = 0; i < kBatch; ++i, row += kBoxKeys) {
          const uint32_t codes = shared_address(strip(first / kStripRows + row / kStripRows).codes);
          load_box(codes + row % kStripRows * kRowBytes, problem_.maps[operand_], at[i], landed(),
                   S::kWide ? Reuse::kUsual : Reuse::kNever);
        }
      }
    }
  }

  // Serves what `TileLoader` also gathers. A key past the request's end gets codes and a scale of zero.
  template <int kRowBytes>
  __device__ void gather_tile(const Work& work, int tile) {
    const auto own_key = [&](int index) {
      return find(work, stored_key<S>(problem_, work, tile, index * kStripRows + lane()));
    };
    Key key = own_key(0);
    await_room(false);
#pragma unroll 1
    for (int index = 0; index < kStrips; ++index) {
      copy_scales<kRowBytes, 1>(strip(index), lane(), key);
      gather_codes<kRowBytes>(strip(index).codes, cache_.codes.at(key.page, key.slot, key.head), key.exists);
      if (index + 1 < kStrips) key = own_key(index + 1);
    }
  }

  // Of `kCount` neighbours in one page, from `key` on.
  template <int kRowBytes, int kCount>
  __device__ void copy_scales(Strip<S::kDim>& strip, uint32_t row, Key key) const {
    if constexpr (kRowBytes == S::kDim) {
      copy_per_key<sizeof(float), kCount>(cache_.scales, key, row, strip.scales, nullptr);
    } else {
      copy_per_key<sizeof(uint16_t), kCount>(cache_.scales, key, row, strip.scales, strip.scale_places);
      copy_per_key<sizeof(uint8_t), kCount>(cache_.zeros, key, row, strip.zeros, strip.zero_places);
    }
  }

  template <int kBytes, int kCount>
  __device__ static void copy_per_key(const RowBytes& from, Key key, uint32_t row, uint32_t* words,
                                      uint8_t* places) {
    constexpr int kWord = sizeof(uint32_t);
    const uint8_t* source = from.at(key.page, key.slot, key.head);
    if (kCount == 4 && from.in_fours) {
      copy_bytes<4 * kBytes>(words + row, source);
      if (kBytes < kWord)
        *reinterpret_cast<uint32_t*>(places + row) = row * kWord * 0x01010101 + kBytes * 0x03020100;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i, source += from.slot_stride) {
      const uint32_t ahead = kBytes < kWord ? reinterpret_cast<uintptr_t>(source) % kWord : 0;
      copy_bytes<kWord>(words + row + i, source - ahead, key.exists ? ahead + kBytes : 0);
      if (kBytes < kWord) places[row + i] = (row + i) * kWord + ahead;
    }
  }

  // Fills a strip's rows, and pads them with zeros. Lane r gives row r's address.
  template <int kRowBytes>
  __device__ void gather_codes(uint8_t* rows, const uint8_t* own, bool exists) const {
    if (!cache_.aligned) {
#pragma unroll 1
      for (int i = 0; i < kRowBytes; ++i) {
        rows[place_of_codes<kRowBytes>(lane(), i / kVectorBytes) + i % kVectorBytes] =
            exists && i < problem_.row_bytes ? own[i * cache_.code_stride] : 0;
      }
      return;
    }
    constexpr int kVectors = kRowBytes / kVectorBytes, kRowsAtOnce = kWarpSize / kVectors;
    const uint32_t vector = lane() % kVectors, first_row = lane() / kVectors;
    const bool is_inside = vector * static_cast<int>(kVectorBytes) < problem_.row_bytes;
    const uint32_t existing = __ballot_sync(kWholeWarp, exists) >> first_row & -uint32_t{is_inside};
#pragma unroll(S::kWide ? 2 : kVectors)
    for (int skipped = 0; skipped < kStripRows; skipped += kRowsAtOnce) {
      const uint64_t row = __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own), first_row + skipped);
      copy_vector(shared_address(rows) + place_of_codes<kRowBytes>(first_row + skipped, vector),
                  reinterpret_cast<const uint4*>(row) + vector, existing & 1u << skipped);
    }
  }

  const CodedProblem& problem_;
  const CodedCache& cache_;
  CodedShared<S>& shared_;
  const Operand operand_;
  Cursor<S::kStages> cursor_;
  LoadedIndex next_page_ = {};
};

}  // namespace truewarp::hopper
