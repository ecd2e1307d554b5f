// The parts of sampling that are the same on every device: noise, a row's settings, and mass.
#pragma once

#include <cmath>

#include "truewarp/tensors.h"

namespace truewarp {

// The random bits of four consecutive tokens.
struct RandomBlock {
  uint32_t words[4];
};

TW_INLINE uint64_t wide_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  // From the expression below, nvcc makes a 64-bit product and spends an addition on its zero half.
  uint64_t product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
#else
  return uint64_t{a} * b;
#endif
}

// Philox4x32-10 with the seed as key and (block, position, 0) as counter.
TW_INLINE RandomBlock random_block(uint64_t seed, uint64_t position, uint32_t block) {
  uint32_t a = block, b = position, c = position >> 32, d = 0;
  uint32_t key_low = seed, key_high = seed >> 32;
  for (int round = 0; round < 10; ++round) {
    const uint64_t low = wide_product(a, 0xD2511F53u), high = wide_product(c, 0xCD9E8D57u);
    a = static_cast<uint32_t>(high >> 32) ^ b ^ key_low;
    b = high;
    c = static_cast<uint32_t>(low >> 32) ^ d ^ key_high;
    d = low;
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return {{a, b, c, d}};
}

// Finite for any bits. The draws that win come from small `uniform`, where a float loses none of them.
TW_INLINE float gumbel(uint32_t bits) {
  const float uniform = fminf((static_cast<float>(bits) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

// A token's log-probability relative to the best one's. The comparison serves a best of +inf.
TW_INLINE float relative_score(float logit, float best, float temperature) {
  return logit == best ? 0.0f : (logit - best) / temperature;
}

// Probability mass is summed as integers in this unit, so that the order of the sum cannot matter.
// The best token weighs 2^40, and 2^21 tokens still fit in 64 bits.
constexpr float kUnitMass = 0x1p40f;

// The mass that top-p must reach. It is never 0, so the best token always stays.
TW_INLINE uint64_t top_p_target(uint64_t total, float top_p) {
  const double target = ceil(static_cast<double>(total) * top_p);
  return target < 1 ? 1 : static_cast<uint64_t>(target);
}

// A row's filters, with every out-of-range value given its documented meaning.
struct Filters {
  bool best_only;
  float temperature;
  int64_t top_k;  // 0 when off.
  float top_p;    // 1 when off.
  float min_p;    // 0 when off.

  static TW_INLINE Filters of(float t, int64_t k, float p, float floor, int64_t vocabulary) {
    const bool best_only = !(t > 0) || k == 1 || p <= 0 || floor > 1;
    return {best_only, best_only ? 1.0f : t, k > 0 && k < vocabulary ? k : 0, p < 1 ? p : 1.0f,
            floor > 0 && !best_only ? floor : 0.0f};
  }
};

struct Settings {
  Indices seeds, positions;
  PerRow<float> temperature;
  Indices top_k;
  PerRow<float> top_p, min_p;

  TW_INLINE Filters filters(int64_t row, int64_t vocabulary) const {
    return Filters::of(temperature[row], top_k[row], top_p[row], min_p[row], vocabulary);
  }
};

}  // namespace truewarp
