// Rotates one head, for `rope` and the operators that fuse it.
#pragma once

#include "truewarp/cpu/memory.h"

namespace truewarp {

// The table's row for `position`, or NaNs if it has none.
inline Row<const float> angles_at(const Rows<const float>& table, int64_t position) {
  static constexpr float kUnknown = NAN;
  if (position >= 0 && position < table.count()) return table[position];
  return {&kUnknown, table.width(), 0, false};
}

// Takes every other lane of two vectors, and puts them back.
template <int kParity>
constexpr int unzipped(int lane) {
  return 2 * lane + kParity;
}

template <int kHalf>
constexpr int zipped(int lane) {
  return lane % 2 * kLanes + (kHalf * kLanes + lane) / 2;
}

TW_INLINE void rotate_pairs(Floats& first, Floats& second, Floats cos, Floats sin) {
  const Floats turned = multiply_add(first, cos, -(second * sin));
  second = multiply_add(second, cos, first * sin);
  first = turned;
}

// Both members of a pair are read before either is written, so `out` may be `x`.
template <typename T>
void rotate(Row<const T> x, Row<const float> angles, bool interleaved, Row<T> out) {
  const int64_t rotary = angles.width, pairs = rotary / 2;
  const Row<const float> cos = angles.slice(0, pairs), sin = angles.slice(pairs, pairs);
  if (interleaved) {
    const Row<T> target = out.slice(0, rotary);
    for (int64_t pair = 0; pair < pairs; pair += kLanes) {
      const Floats low = load(x, 2 * pair), high = load(x, 2 * pair + kLanes);
      Floats first = shuffle<unzipped<0>>(low, high), second = shuffle<unzipped<1>>(low, high);
      rotate_pairs(first, second, load(cos, pair), load(sin, pair));
      store(target, 2 * pair, shuffle<zipped<0>>(first, second));
      store(target, 2 * pair + kLanes, shuffle<zipped<1>>(first, second));
    }
  } else {
    const Row<T> firsts = out.slice(0, pairs), seconds = out.slice(pairs, pairs);
    for (int64_t pair = 0; pair < pairs; pair += kLanes) {
      Floats first = load(x, pair), second = load(x, pairs + pair);
      rotate_pairs(first, second, load(cos, pair), load(sin, pair));
      store(firsts, pair, first);
      store(seconds, pair, second);
    }
  }
  copy(x.slice(rotary, x.width - rotary), out.slice(rotary, x.width - rotary));
}

}  // namespace truewarp
