// Chooses the plan of Hopper's weight-only kernel, by a rough count of clock cycles.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "widths.h"

namespace truewarp::weight_only {

// What a multiprocessor has, and what each block takes of it beyond what it asks for.
constexpr int kSharedBytes = 228 << 10, kBlockOverheadBytes = 2 << 10;

struct Work {
  // `experts` is 1 for a plain product.
  int64_t rows, weight_rows, depth, experts;
  // Of one warp's weights in one step.
  int stage_bytes;
  // Narrow tiles have their weights in the stages of x.
  bool is_boxed;
  int multiprocessors;
};

struct Choice {
  Plan plan;
  int input_stages, shared_bytes;
  double cycles;
};

inline std::optional<Choice> weigh(const Work& work, const Width& width, const Plan& plan) {
  const int64_t busy = std::min(work.experts, work.rows);
  // An expert's last tile is half empty on average, and its share varies.
  const int64_t down = work.experts == 1 ? ceil_div(work.rows, width.rows)
                                         : busy * ceil_div(ceil_div(5 * work.rows, 4 * busy), width.rows);
  const int64_t blocks = down * ceil_div(work.weight_rows, plan.members * kWarpRows) * plan.cluster;
  const int64_t each = ceil_div(blocks, work.multiprocessors);

  const bool boxed = work.is_boxed && !width.uses_wgmma;
  int input_stages = width.uses_wgmma ? (each > 1 && width.rows < 128 ? 4 : 6) : plan.crew_steps > 4 ? 3 : 2;
  const auto bytes = [&] {
    const int rings = plan.crews * input_stages * width.stage_bytes +
                      plan.warps() * (boxed ? input_stages : kStreamStages) * work.stage_bytes;
    return std::max(rings, plan.sums_bytes(width.rows)) + kBlockOverheadBytes;
  };
  const int least_stages = width.uses_wgmma ? 4 : 2;
  while (bytes() > kSharedBytes && input_stages > least_stages) --input_stages;
  if (bytes() > kSharedBytes || plan.crews * input_stages > kMaxSlots) return std::nullopt;

  const int fit =
      std::min(kSharedBytes / bytes(), (width.most_warps + 4) / (plan.warps() + width.loading_warps));
  const int together = std::min<int64_t>(each, fit), warps = together * plan.warps();
  // The figures were fitted on an H100, with 4-bit weights of Qwen3-8B's shapes.
  const double latency = width.uses_wgmma ? 600 + 2.6 * width.rows : 280;
  const double issuing = latency + ceil_div(warps, 4) * (510 + 2.9 * width.rows);
  const double weight_bytes = warps * work.stage_bytes;
  const double x_bytes = together * plan.crews * std::min<int64_t>(width.rows, work.rows) * kStep * 2;
  // Tiles that share weights read them from the memory once.
  const double step = std::max({issuing, width.uses_wgmma ? 1450.0 : 0.0, weight_bytes * busy / down / 15,
                                (weight_bytes + x_bytes) / 55});
  const double overhead = 5000 + 25 * width.rows + 500 * (plan.cluster - 1) + 1500 * (work.experts > 1);
  // Blocks that are together hide some of each other's overhead, but seldom end together.
  const double waves = together == 1 ? each : std::max(1.0 * each / together, ceil_div(each, together) - 0.5);
  const double cycles = 150.0 * each +
                        waves * (plan.crew_steps * step + overhead / together) * (together > 1 ? 1.1 : 1) +
                        overhead * (together - 1) / together;
  // A block asks for enough that no multiprocessor takes more than its share while others stand idle.
  const int least_bytes = kSharedBytes / (each + 1) + 1024;
  return Choice{plan, input_stages, std::max(bytes(), least_bytes) - kBlockOverheadBytes, cycles};
}

inline std::optional<Choice> choose(const Work& work, std::initializer_list<int> widths) {
  const Segments segments(work.depth);
  std::optional<Choice> best;
  for (const int rows : widths) {
    const Width width(rows);
    const int unit = width.uses_wgmma ? 4 : 1;
    // No cluster stands for no split. Larger ones would leave some multiprocessors out.
    for (const int cluster : {0, 1, 2}) {
      if (cluster > segments.count) continue;
      const int crews = cluster ? ceil_div(segments.count, cluster) : 1;
      for (int members = unit; members * crews <= width.most_warps; members += unit) {
        const auto choice = weigh(work, width, Plan(segments, rows, members, crews, std::max(cluster, 1)));
        if (choice && (!best || choice->cycles < best->cycles)) best = choice;
      }
    }
  }
  return best;
}

}  // namespace truewarp::weight_only
