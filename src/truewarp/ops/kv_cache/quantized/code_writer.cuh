// Quantises a head that a team holds in registers, and stores it in a cache. formats.py's `encode` takes the
// same steps.
#pragma once

#include "../../quantization/scales.cuh"
#include "../slots.cuh"
#include "truewarp/cuda/teams.cuh"

namespace truewarp::kv_cache {

// uint4 shuffles its codes among this many neighbouring packs (see weight_only/packing.py).
constexpr int kShuffledPacks = 4;

template <typename T>
class CodeWriter {
 public:
  CodeWriter(Tensor codes, Tensor scales, const MaybeTensor& zeros)
      : is_fp8_(codes.dtype().code == kDLFloat8_e4m3fn),
        rule_(is_fp8_ ? quantization::Format::kFp8 : quantization::Format::kInt8, false),
        codes_(codes),
        zeros_(zeros),
        wide_scales_(scales),
        narrow_scales_(scales) {}

  // Member m holds packs m and m + the team's size, with zeros past the head's end. The whole warp must take
  // part.
  __device__ void write(const Teams& teams, Place place, uint32_t head, const Packs<T, 2>& packs) const {
    const Row<uint8_t> row = codes_.row(place.page, place.row, head);
    const bool leads = place.exists && teams.member() == 0;
    if (zeros_) {
      const auto extent = team_extent<true>(teams, packs);
      const T stored = covering_scale(extent[0] * (1 / kTop) + extent[1] * (1 / kTop));
      const float scale = static_cast<float>(stored), zero = clamp_code(rintf(extent[1] / scale));
#pragma unroll
      for (int i = 0; i < 2; ++i)
        store(row, teams.member() + i * teams.size(), shuffled_codes(packs[i], scale, zero), place.exists);
      if (leads) narrow_scales_.row(place.page, place.row, head)[0] = stored;
      if (leads) zeros_.row(place.page, place.row, head)[0] = static_cast<uint8_t>(zero);
    } else {
      using quantization::Code;
      const quantization::Scale scale = rule_(team_extent<false>(teams, packs));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint2 codes = is_fp8_ ? quantization::encode<Code::kE4m3>(packs[i], scale)
                                    : quantization::encode<Code::kInt8>(packs[i], scale);
        store(row, teams.member() + i * teams.size(), codes, place.exists);
      }
      if (leads) wide_scales_.row(place.page, place.row, head)[0] = scale.wide;
    }
  }

 private:
  static constexpr float kTop = 15.0f;

  template <bool kTwoSided>
  __device__ static auto team_extent(const Teams& teams, const Packs<T, 2>& packs) {
    auto extent = quantization::extent_of<kTwoSided>(packs, true);
    for (int distance = 1; distance < teams.size(); distance *= 2) extent.include_lane_at(distance);
    return extent;
  }

  // The least T that is above zero and not below `wanted`.
  __device__ static T covering_scale(float wanted) {
    T scale = static_cast<T>(wanted);
    std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t> bits;
    memcpy(&bits, &scale, sizeof(T));
    bits += static_cast<float>(scale) < wanted || bits == 0;
    memcpy(static_cast<void*>(&scale), &bits, sizeof(T));
    return scale;
  }

  // NaN gives 0.
  __device__ static float clamp_code(float code) { return fminf(fmaxf(code, 0.0f), kTop); }

  // Word w of a run holds the w-th pair of each of its packs. Member m returns word m % 4.
  __device__ static uint32_t shuffled_codes(const Pack<T>& pack, float scale, float zero) {
    const Floats values = widen(pack);
    const auto code = [&](int i) {
      return static_cast<uint32_t>(clamp_code(rintf(values[i] / scale) + zero));
    };
    uint32_t pairs = 0, word = 0;
#pragma unroll
    for (int w = 0; w < kShuffledPacks; ++w) pairs |= (code(2 * w) | code(2 * w + 1) << 16) << 4 * w;
    const int own = threadIdx.x % kShuffledPacks;
#pragma unroll
    for (int distance = 0; distance < kShuffledPacks; ++distance) {
      const uint32_t theirs = __shfl_xor_sync(kWholeWarp, pairs, distance);
      word |= (theirs >> 4 * own & 0x000F000F) << 4 * (own ^ distance);
    }
    return word;
  }

  // Stores the `index`-th piece of a row, if it has that many.
  template <typename Piece>
  __device__ static void store(const Row<uint8_t>& row, int index, Piece piece, bool wanted) {
    if (!wanted || index * static_cast<int>(sizeof(Piece)) >= row.width) return;
    if (row.aligned) {
      reinterpret_cast<Piece*>(row.data)[index] = piece;
      return;
    }
    uint64_t bytes = 0;
    memcpy(&bytes, &piece, sizeof(piece));
#pragma unroll 1
    for (int i = 0; i < static_cast<int>(sizeof(Piece)); ++i) row[index * sizeof(Piece) + i] = bytes >> 8 * i;
  }

  bool is_fp8_;
  quantization::WideRule rule_;
  RowArray<uint8_t, 3> codes_, zeros_;
  // Two views of one tensor, whose dtype depends on the format.
  RowArray<float, 3> wide_scales_;
  RowArray<T, 3> narrow_scales_;
};

}  // namespace truewarp::kv_cache
