// A token's scores come from scalar code, which has no vector body and tail that could round differently.
#include <functional>
#include <numeric>
#include <vector>

#include "rules.h"
#include "truewarp/cpu/memory.h"
#include "truewarp/cpu/threads.h"

namespace truewarp {
namespace {

// The larger of two keys has the higher rank, or else the lower id.
uint64_t key_of(uint32_t rank, uint32_t id) { return uint64_t{rank} << 32 | ~id; }
int id_of(uint64_t key) { return ~static_cast<uint32_t>(key); }

void sort_best(uint64_t* keys, int count, int best) {
  std::partial_sort(keys, keys + best, keys + count, std::greater<>());
}

Normalizer normalizer_of(const Rule& rule, const float* logits, int count) {
  if (rule.score != Score::kSoftmax) return {};
  uint32_t highest = kNoRank;
  for (int id = 0; id < count; ++id) highest = std::max(highest, rank_of(logits[id]));
  const float peak = value_of(highest);
  if (!rule.needs_total()) return {peak};
  double total = 0;
  for (int id = 0; id < count; ++id) total += expf(logits[id] - peak);
  return {peak, static_cast<float>(total)};
}

// Takes the experts of all but the best groups out of the running.
void keep_best_groups(const Rule& rule, std::vector<uint64_t>& keys) {
  const int size = keys.size() / rule.groups;
  uint64_t groups[32];
  for (int group = 0; group < rule.groups; ++group) {
    uint64_t* members = &keys[group * size];
    sort_best(members, size, 2);
    groups[group] = key_of(rank_of(value_of(members[0] >> 32) + value_of(members[1] >> 32)), group);
  }
  sort_best(groups, rule.groups, rule.top_groups);
  for (int place = rule.top_groups; place < rule.groups; ++place)
    std::fill_n(&keys[id_of(groups[place]) * size], size, 0);
}

void route(Tensor logits, int top_k, tvm::ffi::String score, bool renormalize, double scale, MaybeTensor bias,
           int groups, int top_groups, MaybeTensor replicas, Tensor weights, Tensor experts,
           MaybeTensor chosen) {
  const Rule rule = rule_of(top_k, score, renormalize, scale, bias, groups, top_groups, replicas);
  const Rows<float> weight_rows(weights);
  const Rows<int32_t> expert_rows(experts), chosen_rows(chosen);
  const int count = logits.size(-1);
  switch_float(logits, [&](auto element) {
    const Rows<const decltype(element)> inputs(logits);
    parallel_ranges(inputs.count(), 32.0 * count, [&](int64_t begin, int64_t end) {
      const Scratch row(round_up(count, kLanes));
      std::vector<uint64_t> keys(count);
      for (int64_t token = begin; token < end; ++token) {
        widen(inputs[token], round_up(count, kLanes), row.data());
        const Normalizer normalizer = normalizer_of(rule, row.data(), count);
        for (int id = 0; id < count; ++id) {
          const float merit = rule.chooses_by_logit() ? row[id] : rule.score_of(row[id], normalizer);
          keys[id] = key_of(rank_of(rule.bias ? merit + rule.bias.first()[id] : merit), id);
        }
        if (groups > 1) keep_best_groups(rule, keys);
        sort_best(keys.data(), count, top_k);

        double sum = 0;
        for (int choice = 0; choice < top_k; ++choice)
          sum += rule.score_of(row[id_of(keys[choice])], normalizer);
        for (int choice = 0; choice < top_k; ++choice) {
          const int id = id_of(keys[choice]);
          const float weight = rule.weight_of(rule.score_of(row[id], normalizer), sum);
          weight_rows[token][choice] = weight == weight ? weight : NAN;
          expert_rows[token][choice] = rule.replicas ? rule.replica_of(id, row[id]) : id;
          if (chosen_rows) chosen_rows[token][choice] = id;
        }
      }
    });
  });
}

// A counting sort, in which dropped copies come last, as one more expert's.
void permute(Tensor x, Tensor experts, Tensor rows, Tensor offsets, Tensor places) {
  const int64_t count = offsets.size(0) - 1, copies = rows.size(0), top_k = experts.size(1);
  const Indices ids(experts);
  const Elements<int32_t> offset_of(offsets), place_of(places);
  const auto bin_of = [&](int64_t copy) { return std::min<uint64_t>(ids[copy], count); };
  std::vector<int32_t> next(count + 1);
  for (int64_t copy = 0; copy < copies; ++copy) ++next[bin_of(copy)];
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  for (int64_t expert = 0; expert <= count; ++expert) offset_of[expert] = next[expert];
  const int64_t kept = next[count];
  for (int64_t copy = 0; copy < copies; ++copy) {
    const int32_t place = next[bin_of(copy)]++;
    place_of[copy] = place < kept ? place : -1;
  }
  switch_float(x, [&](auto zero) {
    using T = decltype(zero);
    const Rows<const T> sources(x);
    const Rows<T> targets(rows);
    const Row<const T> zeros = {&zero, targets.width(), 0, false};
    parallel_for(copies, targets.width(), [&](int64_t index) {
      if (place_of[index] >= 0) copy(sources[index / top_k], targets[place_of[index]]);
      if (index >= kept) copy(zeros, targets[index]);
    });
  });
}

void combine(Tensor rows, Tensor places, Tensor weights, MaybeTensor shared, Tensor out) {
  const Rows<const int32_t> place_rows(places);
  const Rows<const float> weight_rows(weights);
  const int64_t top_k = places.size(-1), row_count = rows.size(0);
  switch_float(rows, [&](auto element) {
    using T = decltype(element);
    const RowArray<const T, 1> sources(rows);
    const Rows<const T> extras(shared);
    const Rows<T> targets(out);
    parallel_for(targets.count(), (top_k + 1) * targets.width(), [&](int64_t token) {
      const Row<const int32_t> own_places = place_rows[token];
      const Row<const float> own_weights = weight_rows[token];
      for (int64_t column = 0; column < targets.width(); column += kLanes) {
        Floats total = {};
        for (int64_t choice = 0; choice < top_k; ++choice) {
          const int64_t place = own_places[choice];
          if (place < 0 || place >= row_count) continue;
          total = multiply_add(splat(own_weights[choice]), load(sources.row(place), column), total);
        }
        store(targets[token], column, extras ? total + load(extras[token], column) : total);
      }
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(route, route);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(permute, permute);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(combine, combine);

}  // namespace truewarp
