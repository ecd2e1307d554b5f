// The warps that bring a quantised cache's keys, or its values, as they are stored.
#pragma once

#include "../producer.cuh"
#include "codes.cuh"

namespace truewarp::hopper {

// Starts a copy of the first `bytes` of an aligned word, with zeros for the rest.
__device__ __forceinline__ void copy_word(uint32_t target, const void* source, uint32_t bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void prefetch_nearby(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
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
    const Key key = find(work, tile * kTileKeys + first);
    const uint32_t later = min((tile + 2) * kTileKeys + first, work.keys - 1);
    prefetch_nearby(problem_.page_table.address(work.request, later / problem_.by_page_size));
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
    const auto copy = [&](const RowBytes& from, uint32_t bytes, uint32_t* words, uint8_t* shifts) {
      const uint8_t* source = from.at(key.page, key.slot, key.head);
#pragma unroll
      for (int i = 0; i < kCount; ++i, source += from.slot_stride) {
        const uint32_t ahead = shifts ? reinterpret_cast<uintptr_t>(source) % sizeof(uint32_t) : 0;
        copy_word(shared_address(words + row + i), source - ahead, key.exists ? ahead + bytes : 0);
        if (shifts) shifts[row + i] = 8 * ahead;
      }
    };
    if constexpr (kRowBytes == S::kDim) {
      copy(cache_.scales, sizeof(float), strip.scales, nullptr);
    } else {
      copy(cache_.scales, sizeof(uint16_t), strip.scales, strip.scale_shifts);
      copy(cache_.zeros, sizeof(uint8_t), strip.zeros, strip.zero_shifts);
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
};

}  // namespace truewarp::hopper
