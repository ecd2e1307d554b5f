// Sampling, a row to a thread. Each token has a mass, e^score, and a filter drops one by zeroing that.
// The filters find their boundary by radix selection, so the vocabulary is never sorted.
#include <vector>

#include "rules.h"
#include "truewarp/cpu/arithmetic.h"
#include "truewarp/cpu/threads.h"

namespace truewarp {
namespace {

// Random bits are made for this many tokens at once. A row is padded to a multiple of it.
constexpr int kBatch = 64;

// Smaller for a larger logit.
TW_INLINE uint32_t rank_key(float logit) {
  const uint32_t bits = bits_as<uint32_t>(logit);
  return bits >> 31 ? bits : bits ^ 0x7fffffffu;
}

TW_INLINE uint64_t integer_mass(float mass) { return static_cast<int64_t>(mass * kUnitMass); }

class Sampler {
 public:
  explicit Sampler(int32_t vocabulary)
      : vocabulary_(vocabulary), padded_(round_up(vocabulary, kBatch)), logits_(padded_), masses_(padded_) {}

  // Returns the id of the best token, or -1 if there is no candidate.
  template <typename T>
  int32_t take_row(Row<const T> row) {
    Floats largest = splat(-INFINITY);
    Ints found_at = {};
    for (int32_t id = 0; id < padded_; id += kLanes) {
      // NaN is no candidate. Adding zero turns -0 into +0, so that equal logits have equal bits.
      const Floats logit = larger(load(row, id, -INFINITY) + 0.0f, splat(-INFINITY));
      store(&logits_[id], logit);
      found_at = logit > largest ? Ints{} + id : found_at;
      largest = larger(logit, largest);
    }
    best_logit_ = largest_lane(largest);
    best_id_ = padded_;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (largest[lane] == best_logit_) best_id_ = std::min(best_id_, found_at[lane] + lane);
    }
    return best_logit_ == -INFINITY ? -1 : best_id_;
  }

  void filter(const Filters& filters) {
    temperature_ = filters.temperature;
    for (int32_t id = 0; id < padded_; id += kLanes) {
      const Floats logit = load(&logits_[id]);
      const Floats score = logit == best_logit_ ? Floats{} : (logit - best_logit_) / temperature_;
      store(&masses_[id], score > -INFINITY ? exp_nonpositive(score) : Floats{});
    }
    if (filters.top_k > 0 && list_candidates() > filters.top_k) {
      keep_best(filters.top_k, [](int32_t) { return 1; });
    }
    if (filters.top_p < 1) {
      list_candidates();
      const auto mass = [&](int32_t id) { return integer_mass(masses_[id]); };
      uint64_t total = 0;
      for (int32_t id : candidates_) total += mass(id);
      keep_best(top_p_target(total, filters.top_p), mass);
    }
    for (int32_t id = 0; filters.min_p > 0 && id < padded_; id += kLanes) {
      const Floats mass = load(&masses_[id]);
      store(&masses_[id], mass < filters.min_p ? Floats{} : mass);
    }
  }

  // The token with the largest score plus noise. Noise is at most -ln(uniform), so a token can pass a
  // `lead` only if uniform * e^lead < mass. That test spares all but a few tokens their two logarithms.
  int32_t draw(uint64_t seed, uint64_t position) const {
    constexpr float kMargin = 0.999f;  // Far more than the rounding on both sides of the test.
    int32_t winner = best_id_;
    float lead = gumbel(random_block(seed, position, winner / 4).words[winner % 4]);
    float bar = std::exp(lead) * kMargin * 0x1p-32f;
    for (int32_t first = 0; first < padded_; first += kBatch) {
      const float* masses = &masses_[first];
      Floats heaviest = {};
      for (int index = 0; index < kBatch; index += kLanes) heaviest = larger(load(masses + index), heaviest);
      if (largest_lane(heaviest) == 0) continue;

      uint32_t bits[kBatch];
      for (int block = 0; block < kBatch / 4; ++block) {
        const RandomBlock random = random_block(seed, position, first / 4 + block);
        for (int word = 0; word < 4; ++word) bits[4 * block + word] = random.words[word];
      }
      for (int index = 0; index < kBatch; ++index) {
        if (bits[index] * bar >= masses[index]) continue;
        const int32_t id = first + index;
        const float value = relative_score(logits_[id], best_logit_, temperature_) + gumbel(bits[index]);
        if (value < lead || (value == lead && id > winner)) continue;
        winner = id;
        lead = value;
        bar = std::exp(lead) * kMargin * 0x1p-32f;
      }
    }
    return winner;
  }

  void write_probabilities(Row<float> out) const {
    LongSum sum;
    for (int32_t id = 0; id < vocabulary_; id += kLanes) sum.add(load(&masses_[id]));
    const float total = sum.total();
    for (int32_t id = 0; id < vocabulary_; id += kLanes) store(out, id, load(&masses_[id]) / total);
  }

 private:
  // Lists the tokens that have mass, in order of id, and returns their number.
  int64_t list_candidates() {
    candidates_.resize(vocabulary_);
    int64_t count = 0;
    for (int32_t id = 0; id < vocabulary_; ++id) {
      candidates_[count] = id;
      count += masses_[id] > 0;
    }
    candidates_.resize(count);
    return count;
  }

  // Keeps the fewest best candidates whose weights reach `target`. Each round finds the next digit of the
  // last one's rank key, and goes on with only the candidates that share it.
  template <typename Weight>
  void keep_best(uint64_t target, const Weight& weight) {
    constexpr int kDigitBits = 11, kDigits = 1 << kDigitBits;
    for (int shift : {21, 10, 0}) {
      const auto digit = [&](int32_t id) { return rank_key(logits_[id]) >> shift & (kDigits - 1); };
      uint64_t weights[kDigits] = {};
      for (int32_t id : candidates_) weights[digit(id)] += weight(id);
      uint32_t boundary = 0;
      while (weights[boundary] < target) target -= weights[boundary++];
      size_t kept = 0;
      for (int32_t id : candidates_) {
        candidates_[kept] = id;
        kept += digit(id) == boundary;
      }
      candidates_.resize(kept);
    }
    // The ones left are tied, so they weigh the same and the lowest ids stay.
    const int32_t last = candidates_[(target - 1) / weight(candidates_[0])];
    const float lowest = logits_[last];
    for (int32_t id = 0; id < padded_; id += kLanes) {
      const Floats logit = load(&logits_[id]);
      const Ints stays = (logit > lowest) | ((logit == lowest) & (lane_numbers() + id <= last));
      store(&masses_[id], stays ? load(&masses_[id]) : Floats{});
    }
  }

  const int32_t vocabulary_, padded_;
  const Scratch logits_, masses_;
  std::vector<int32_t> candidates_;
  int32_t best_id_ = 0;
  float best_logit_ = 0, temperature_ = 1;
};

void sample(Tensor logits, NumberOrTensor seeds, NumberOrTensor positions, NumberOrTensor temperature,
            NumberOrTensor top_k, NumberOrTensor top_p, NumberOrTensor min_p, Tensor out, MaybeTensor probs) {
  const Settings settings = {Indices(seeds), Indices(positions),   PerRow<float>(temperature),
                             Indices(top_k), PerRow<float>(top_p), PerRow<float>(min_p)};
  const Elements<int64_t> tokens(out);
  const Rows<float> probabilities(probs);
  const int32_t vocabulary = logits.size(1);
  parallel_ranges(logits.size(0), 8.0 * vocabulary, [&](int64_t begin, int64_t end) {
    Sampler sampler(vocabulary);
    for (int64_t row = begin; row < end; ++row) {
      int32_t best = -1;
      switch_float(
          logits, [&](auto element) { best = sampler.take_row(Rows<const decltype(element)>(logits)[row]); });
      const Filters filters = settings.filters(row, vocabulary);
      if (best < 0 || filters.best_only) {
        tokens[row] = best;
        if (!probabilities) continue;
        const Row<float> certain = probabilities[row];
        for (int32_t id = 0; id < vocabulary; ++id) certain[id] = id == best;
      } else {
        sampler.filter(filters);
        tokens[row] = sampler.draw(settings.seeds[row], settings.positions[row]);
        if (probabilities) sampler.write_probabilities(probabilities[row]);
      }
    }
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(sample, sample);

}  // namespace truewarp
