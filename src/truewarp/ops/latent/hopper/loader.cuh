// The warpgroup that feeds a block. Each warp brings 16 keys of every tile, and the first also finds the
// work.
#pragma once

#include "codes.cuh"
#include "work_list.cuh"

namespace truewarp::hopper::latent {

template <typename T, bool kQuantized>
class Loader {
 public:
  __device__ Loader(const Problem& problem, Shared& shared)
      : problem_(problem), cache_(problem.cache), shared_(shared), warp_(warp_in_group()) {}

  __device__ void run() {
    WorkList list;
    const auto find = [&](Cursor<kWorkStages> cursor) {
      if (warp_ != 0) return;
      shared_.work_done[cursor.stage].wait(cursor.parity ^ 1);
      list.next(problem_, shared_.work[cursor.stage]);
      arrive_as_warp(shared_.work_found[cursor.stage]);
    };
    for_each_item(shared_, find, [&](const Work& work) { bring_tiles(work); });
  }

 private:
  struct Key {
    int page, slot;  // The slot is -1 past the request's keys.
  };

  __device__ Key find_key(const Work& work, uint32_t key) const {
    if (key >= work.keys) return {0, -1};
    return {problem_.page_table.clamped(problem_.last_page, work.request, key / problem_.by_page_size),
            static_cast<int>(key % problem_.by_page_size)};
  }

  __device__ int64_t offset_of(Key key) const {
    return key.page * cache_.page_bytes + max(key.slot, 0) * cache_.slot_bytes;
  }

  __device__ void bring_tiles(const Work& work) {
    const int first = uniform(work.first_tile), end = uniform(work.end_tile), keys = uniform(work.keys);
    // The L2 cache is better spent on parked values, unless another block will want these keys later. Two
    // leads that start together stay in step.
    const Reuse reuse =
        uniform(work.rows) <= (first == 0 ? 2 * kRows : kRows) ? Reuse::kNever : Reuse::kUsual;
#pragma unroll 1
    for (int tile = first; tile < end; ++tile) {
      const int first_key = tile * kTileKeys + warp_ * kWarpRows;
      const Key own[] = {find_key(work, first_key + lane() / 4), find_key(work, first_key + 8 + lane() / 4)};
      if constexpr (kQuantized) {
        // Each half is decoded while the next one travels.
        gather_half<0>(own);
        if (tile > first) decode_half<1, 1>();
        gather_half<1>(own);
        decode_half<0, 1>();
      } else if (cache_.mapped && first_key + kWarpRows <= keys) {
        const int at = uniform(static_cast<int>(offset_of(own[0]) >> cache_.unit_shift));
        copy_half<0>(at, reuse);
        copy_half<1>(at, reuse);
      } else {
        gather_half<0>(own);
        gather_half<1>(own);
      }
      rotary_.advance();
    }
    if (kQuantized && first < end) decode_half<1, 0>();
  }

  __device__ uint16_t* await_room() {
    shared_.empty[half_.stage].wait(half_.parity ^ 1);
    return shared_.halves[half_.stage];
  }

  template <int kHalf>
  __device__ void copy_half(int at, Reuse reuse) {
    constexpr int kHalfBytes = kWarpRows * kHalfWidth * sizeof(T), kRotaryBytes = kHalfBytes / kHalfSlabs;
    const uint32_t target = shared_address(await_room()) + warp_ * kHalfBytes;
    const int half_units = kHalfWidth * sizeof(T) >> cache_.unit_shift;
    Barrier& full = shared_.full[half_.stage];
    if (elected()) {
      full.arrive_expecting(kHalf == 0 ? kHalfBytes + kRotaryBytes : kHalfBytes);
      load_box(target, problem_.half_map, at + kHalf * half_units, full, reuse);
      if (kHalf == 0) {
        load_box(shared_address(shared_.rotary[rotary_.stage]) + warp_ * kRotaryBytes, problem_.rotary_map,
                 at + 2 * half_units, full, reuse);
      }
    }
    half_.advance();
  }

  // Serves what the copy engine cannot, and a request's last keys: what follows them may be NaN, which a
  // weight of zero would not cancel.
  template <int kHalf>
  __device__ void gather_half(const Key (&own)[2]) {
    uint16_t* half = await_room();
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const Key key = which ? own[1] : own[0];
      gather_row<kHalfSlabs>(half, which, key, kHalf * kHalfSlabs);
      if (kHalf == 0) gather_row<1>(shared_.rotary[rotary_.stage], which, key, 2 * kHalfSlabs);
    }
    if constexpr (kQuantized) {
      commit_copies();
    } else {
      shared_.full[half_.stage].expect_vectors();
      arrive_as_warp(shared_.full[half_.stage]);
    }
    half_.advance();
  }

  template <int kSlabs>
  __device__ void gather_row(uint16_t* tile, int which, Key key, int first_slab) const {
    constexpr int kWidth = kSlabs * kSlabChannels;
    const bool exists = key.slot >= 0;
    const char* row = cache_.data + offset_of(key) + first_slab * kSlabChannels * cache_.channel_bytes;
    if constexpr (kQuantized) {
      const float* scales =
          cache_.scales + key.page * cache_.scale_page_stride + max(key.slot, 0) * cache_.scale_slot_stride;
      const uint32_t place = place_of_codes<kWidth>(which);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        copy_scale(shared_address(tile) + second_vector(place) + slab * kSlabBytes,
                   scales + ((first_slab + slab) >> cache_.block_shift) * cache_.scale_block_stride, exists);
      }
      if (cache_.aligned) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          copy_vector(shared_address(tile) + place + slab * kSlabBytes,
                      row + lane() % 4 * kVectorBytes + slab * kSlabChannels, exists);
        }
      } else {
#pragma unroll 1
        for (int slab = 0; slab < kSlabs; ++slab)
          gather_vector<uint8_t>(tile, place + slab * kSlabBytes, row, slab * 4 + lane() % 4, exists);
      }
    } else if (cache_.aligned) {
      copy_slabs<kWidth, kSlabs>(shared_address(tile), which, row, exists);
    } else {
#pragma unroll 1
      for (int vector = lane() % 4; vector < kSlabs * kSlabVectors; vector += 4)
        gather_vector<uint16_t>(tile, place_in_tile<kWidth>(own_row(which), vector), row, vector, exists);
    }
  }

  template <typename Element>
  __device__ void gather_vector(uint16_t* tile, uint32_t place, const char* row, int vector,
                                bool exists) const {
    constexpr int kCount = kVectorBytes / sizeof(Element);
    Element* target = reinterpret_cast<Element*>(tile) + place / sizeof(Element);
#pragma unroll 1
    for (int i = 0; i < kCount; ++i)
      target[i] =
          exists ? *reinterpret_cast<const Element*>(row + (vector * kCount + i) * cache_.channel_bytes) : 0;
  }

  // Decodes the half that was gathered `kLater` before the last.
  template <int kHalf, int kLater>
  __device__ void decode_half() {
    const uint32_t stage = (half_.stage + kHalfStages - 1 - kLater) % kHalfStages;
    const auto expand = [&](auto format) {
      expand_codes<T, decltype(format)::value, kHalfSlabs>(shared_.halves[stage]);
      if (kHalf == 0) expand_codes<T, decltype(format)::value, 1>(shared_.rotary[rotary_.stage]);
    };
    await_copies<kLater>();
    if (cache_.format == Format::kFp8) {
      expand(std::integral_constant<Format, Format::kFp8>{});
    } else {
      expand(std::integral_constant<Format, Format::kInt8>{});
    }
    arrive_as_warp(shared_.full[stage]);
  }

  const Problem& problem_;
  const Cache& cache_;
  Shared& shared_;
  const int warp_;
  Cursor<kHalfStages> half_;
  Cursor<kTileStages> rotary_;
};

}  // namespace truewarp::hopper::latent
