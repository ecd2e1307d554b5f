// The arithmetic of attention, for a block of query rows that share their keys. It is all fp32.
//
// Keys come in tiles of kTileKeys, at fixed positions. A score sums its products in order, in runs of
// kScoreRun channels that are added from left to right. A tile's weighted values are summed in key
// order and then added to the rescaled state. A key that a row cannot see adds an exact zero, so no row
// is affected by the others in its block.
#pragma once

#include <cfloat>

#include "truewarp/cpu/arithmetic.h"

namespace truewarp {

constexpr int kTileKeys = 64;
constexpr int kScoreRun = 16;  // Longer runs are barely faster, and in fp32 less accurate than PyTorch.

// Both matrix products go a panel of kPanelRows by kPanelWidth at a time, held in registers.
constexpr int kPanelVectors = 4, kPanelWidth = kPanelVectors * kLanes;
constexpr int kPanelRows = kRegisters * 3 / 4 / kPanelVectors;

// The keys of a tile that a row sees. If there are none, both are 0.
struct Visible {
  int start, end;
};

// Good to a few ulps. Near zero the formula by exp cancels, so Taylor's series takes over.
TW_INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats square = x * x, decay = exp_nonpositive((x < 0 ? x : -x) * 2.0f);
  const Floats series =
      polynomial(square, {21844.f / 6081075, -1382.f / 155925, 62.f / 2835, -17.f / 315, 2.f / 15, -1.f / 3});
  const Floats far = (1.0f - decay) / (1.0f + decay);
  return square < 0.2f ? multiply_add(series * square, x, x) : x < 0 ? -far : far;
}

struct Matrix {
  float* data;
  int64_t stride;

  TW_INLINE float* operator[](int64_t row) const { return data + row * stride; }
  TW_INLINE Matrix from(int64_t row, int64_t column) const { return {(*this)[row] + column, stride}; }
};

// Calls `take(row, column, vector)` with each part of a @ b, for the panel at the matrices' corner.
template <typename Take>
TW_INLINE void multiply_panel(Matrix a, Matrix b, int64_t rows, int64_t depth, const Take& take) {
  switch_count<kPanelRows>(rows, [&](auto count) __attribute__((always_inline)) {
    constexpr int kRows = decltype(count)::value;
    Floats sums[kRows][kPanelVectors] = {};
    int64_t step = 0;
    do {
      Floats left[kRows];
      TW_UNROLL for (int row = 0; row < kRows; ++row) left[row] = splat(a[row][step]);
      TW_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Floats right = in_register(load(b[step] + vector * kLanes));
        TW_UNROLL for (int row = 0; row < kRows; ++row) {
          sums[row][vector] = multiply_add(left[row], right, sums[row][vector]);
        }
      }
    } while (++step < depth);
    TW_UNROLL for (int row = 0; row < kRows; ++row) {
      TW_UNROLL for (int vector = 0; vector < kPanelVectors; ++vector) {
        take(row, vector * kLanes, sums[row][vector]);
      }
    }
  });
}

// What some keys contribute to each row: the largest unscaled score, and relative to that the sum of
// the weights, lane by lane, and of the weighted values.
class SoftmaxState {
 public:
  SoftmaxState(int64_t rows, int64_t dim, float scale)
      : width_(round_up(dim, kPanelWidth)), scale_(scale), best_(rows), sums_(rows * (width_ + kLanes)) {}

  // The empty state has a finite best score, so that no difference of scores is ever NaN.
  void clear(int64_t rows) {
    std::fill_n(best_.data(), rows, -FLT_MAX);
    std::fill_n(sums_.data(), rows * sums().stride, 0.0f);
  }

  // Takes in the state of the keys that follow.
  void fold(const SoftmaxState& next, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      const float best = std::max(best_[row], next.best_[row]);
      const Floats own = weight(splat(best_[row]), best), other = weight(splat(next.best_[row]), best);
      best_[row] = best;
      for (int64_t column = 0; column < sums().stride; column += kLanes) {
        float* sum = sums()[row] + column;
        store(sum, multiply_add(load(sum), own, load(next.sums()[row] + column) * other));
      }
    }
  }

  // Turns a tile's scores for one row into weights, and returns the factor that its values must shrink by.
  TW_INLINE float weigh(int64_t row, float* scores, Visible visible) {
    Floats masked[kTileKeys / kLanes], largest = splat(best_[row]), total = {};
    TW_UNROLL for (int index = 0; index < kTileKeys / kLanes; ++index) {
      masked[index] = load(scores + index * kLanes);
      if (visible.end < kTileKeys) {
        masked[index] = lane_numbers() < visible.end - index * kLanes ? masked[index] : splat(-INFINITY);
      }
      if (visible.start > 0) {
        masked[index] = lane_numbers() < visible.start - index * kLanes ? splat(-INFINITY) : masked[index];
      }
      largest = larger(masked[index], largest);
    }
    const float best = largest_lane(largest);
    for (int index = 0; index < kTileKeys / kLanes; ++index) {
      const Floats weights = weight(masked[index], best);
      store(scores + index * kLanes, weights);
      total += weights;
    }
    const Floats shrink = weight(splat(best_[row]), best);
    best_[row] = best;
    store(sums()[row] + width_, multiply_add(load(sums()[row] + width_), shrink, total));
    return shrink[0];
  }

  // Writes a row's result, and returns its log-sum-exp. A `sink` is one more score, whose value is zero.
  template <typename T>
  float finish(int64_t row, Row<T> out, float sink) const {
    float total = sum_lanes(load(sums()[row] + width_));
    double log_sum = double{best_[row]} * scale_ + std::log(double{total});
    if (sink != -INFINITY) {
      if (total != 0) total *= 1 + std::exp(sink - log_sum);
      log_sum = std::max<double>(log_sum, sink) + std::log1p(std::exp(-std::abs(sink - log_sum)));
    }
    for (int64_t column = 0; column < out.width; column += kLanes) {
      // A masked key's zero can flip the sign of a sum that is zero. Adding +0 settles it.
      store(out, column, total == 0 ? Floats{} : load(sums()[row] + column) / total + 0.0f);
    }
    return log_sum;
  }

  // Each row holds its weighted values, and then a vector of weights.
  TW_INLINE Matrix sums() const { return {sums_.data(), width_ + kLanes}; }

 private:
  TW_INLINE Floats weight(Floats scores, float best) const {
    return exp_nonpositive((scores - best) * scale_);
  }

  int64_t width_;
  float scale_;
  Scratch best_, sums_;
};

// One thread's working copy of a block of queries and a tile of keys and values.
class TileAttention {
 public:
  // Unless `cap_scale` is 0, scores become tanh(cap_scale * score).
  TileAttention(int64_t max_rows, int64_t dim, float cap_scale)
      : cap_scale_(cap_scale),
        dim_(dim),
        width_(round_up(dim, kPanelWidth)),
        queries_(max_rows * width_),
        keys_(width_ * kTileKeys),
        values_(kTileKeys * width_),
        scores_(max_rows * kTileKeys),
        shrink_(max_rows) {}

  template <typename T>
  void take_query(int64_t row, Row<const T> query) {
    widen(query, width_, queries()[row]);
  }

  // Takes the kLanes keys from `first` on in the tile, whose channels are `step` apart.
  template <typename T>
  void take_keys(int64_t first, const T* const (&keys)[kLanes], int64_t step) {
    const Matrix target = channels().from(0, first);
    const auto take = [&](int64_t column, const auto& load_key) {
      Floats square[kLanes];
      TW_UNROLL for (int key = 0; key < kLanes; ++key) square[key] = load_key(keys[key] + column * step);
      transpose(square);
      TW_UNROLL for (int lane = 0; lane < kLanes; ++lane) store(target[column + lane], square[lane]);
    };
    const int64_t adjacent = step == 1 ? dim_ - dim_ % kLanes : 0;
    for (int64_t column = 0; column < adjacent; column += kLanes) {
      take(column, [](const T* source) { return load(source); });
    }
    for (int64_t column = adjacent; column < dim_; column += kLanes) {
      take(column, [&](const T* source) { return gather(source, step, dim_ - column, 0); });
    }
  }

  template <typename T>
  TW_INLINE void take_value(int64_t key, Row<const T> value) {
    widen(value, width_, values()[key]);
  }

  // Adds the tile to `state`.
  __attribute__((noinline)) void attend(int64_t rows, const Visible* visible, SoftmaxState& state) {
    int64_t first = 0;
    while (first < rows && visible[first].end == 0) ++first;
    while (first < rows && visible[rows - 1].end == 0) --rows;
    const auto seen_by_panel = [&](int64_t row) {
      int end = 1;
      for (int64_t next = row; next < std::min(row + kPanelRows, rows); ++next)
        end = std::max(end, visible[next].end);
      return end;
    };

    for (int64_t key = 0; key < kTileKeys; key += kPanelWidth) {
      for (int64_t row = first; row < rows; row += kPanelRows) {
        if (key < seen_by_panel(row)) score_panel(row, rows - row, key);
      }
    }
    for (int64_t row = first; row < rows; ++row) {
      if (cap_scale_ != 0) cap(scores()[row]);
      shrink_[row] = state.weigh(row, scores()[row], visible[row]);
    }
    for (int64_t column = 0; column < width_; column += kPanelWidth) {
      for (int64_t row = first; row < rows; row += kPanelRows) {
        add_values(row, rows - row, column, seen_by_panel(row), state.sums().from(row, column));
      }
    }
  }

 private:
  Matrix queries() const { return {queries_.data(), width_}; }
  Matrix channels() const { return {keys_.data(), kTileKeys}; }  // The keys, transposed.
  Matrix values() const { return {values_.data(), width_}; }
  Matrix scores() const { return {scores_.data(), kTileKeys}; }

  void cap(float* scores) const {
    for (int key = 0; key < kTileKeys; key += kLanes)
      store(scores + key, hyperbolic_tangent(load(scores + key) * cap_scale_));
  }

  void score_panel(int64_t row, int64_t rows, int64_t key) const {
    const Matrix out = scores().from(row, key);
    for (int64_t channel = 0; channel < dim_; channel += kScoreRun) {
      multiply_panel(queries().from(row, channel), channels().from(channel, key), rows,
                     std::min<int64_t>(kScoreRun, dim_ - channel), [&](int down, int across, Floats sum) {
                       store(out[down] + across, channel == 0 ? sum : load(out[down] + across) + sum);
                     });
    }
  }

  void add_values(int64_t row, int64_t rows, int64_t column, int keys, Matrix out) const {
    const float* shrink = &shrink_[row];
    multiply_panel(
        scores().from(row, 0), values().from(0, column), rows, keys, [&](int down, int across, Floats sum) {
          store(out[down] + across, multiply_add(load(out[down] + across), splat(shrink[down]), sum));
        });
  }

  float cap_scale_;
  int64_t dim_, width_;
  Scratch queries_, keys_, values_, scores_, shrink_;
};

}  // namespace truewarp
