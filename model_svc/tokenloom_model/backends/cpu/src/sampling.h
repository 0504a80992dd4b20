// Draws a token by Gumbel-max. reference_sampling.py is the specification, which is frozen.
//
// Each filter keeps the logits at or above some floor, so the row is never sorted.
#pragma once

#include <array>
#include <functional>

#include "logits.h"

struct SamplingParams {
  float temperature;  // 0 takes the best token.
  uint32_t top_k;
  float top_p, min_p;
  uint64_t seed;
  uint32_t sequence_index, position;
};

// Philox4x32-10, by Salmon, Moraes, Dror and Shaw.
static INLINE std::array<uint32_t, 4> philox(std::array<uint32_t, 4> c, uint64_t key) {
  uint32_t low = key, high = key >> 32;
  UNROLL for (int round = 0; round < 10; round++, low += 0x9E3779B9, high += 0xBB67AE85) {
    const uint64_t a = uint64_t(0xD2511F53) * c[0], b = uint64_t(0xCD9E8D57) * c[2];
    c = {uint32_t(b >> 32) ^ c[1] ^ low, uint32_t(b), uint32_t(a >> 32) ^ c[3] ^ high, uint32_t(a)};
  }
  return c;
}

struct Distribution {
  const float* logits;
  int64_t size;
  float peak, temperature;
  float floor = -__FLT_MAX__;

  // Calls visit(id, scaled logit, weight) for each token at or above the floor, in order.
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    for (int64_t i = 0; i < size; i += kWidth) {
      const Vec x = load(logits + i, size - i, -kInfinity);
      if (!any(x >= floor)) continue;
      float scaled[kWidth], weight[kWidth];
      store(scaled, (x - peak) / temperature);
      store(weight, exp(load(scaled)));
      for (uint32_t left = bits_of(x >= floor); left; left &= left - 1) {
        const int lane = __builtin_ctz(left);
        visit(int32_t(i + lane), scaled[lane], weight[lane]);
      }
    }
  }
};

// Whole numbers, so that no order of adding them can change a total.
static INLINE int64_t mass_of(float weight) { return int64_t(weight * 0x1p40f); }

// The highest floor that keeps `share` of the mass. A histogram finds the band of logits in which
// that is reached, and only that band is sorted.
static float nucleus_floor(const Distribution& tokens, float share, Scratch& scratch) {
  constexpr int kBands = 1024;  // They span 32 nats; past 28 a mass is zero.
  const auto band_of = [](float scaled) { return int(std::min(scaled * -32, kBands - 1.f)); };
  int64_t masses[kBands] = {}, total = 0;
  tokens.for_each([&](int32_t, float scaled, float weight) {
    masses[band_of(scaled)] += mass_of(weight);
  });
  for (int64_t mass : masses) total += mass;
  const double wanted = double(share) * total;
  int64_t above = 0;
  int band = 0;
  while (band + 1 < kBands && above + masses[band] < wanted) above += masses[band++];

  // The logit with its weight, largest first.
  auto* members = scratch.get<std::array<float, 2>>(tokens.size);
  int64_t count = 0;
  tokens.for_each([&](int32_t id, float scaled, float weight) {
    if (band_of(scaled) == band) members[count++] = {tokens.logits[id], weight};
  });
  std::sort(members, members + count, std::greater<>());
  for (int64_t i = 0; i < count; i++) {
    if ((above += mass_of(members[i][1])) >= wanted) return members[i][0];
  }
  return tokens.floor;
}

static int32_t gumbel_max(const Distribution& tokens, const SamplingParams& draw) {
  double best = -kInfinity;
  int32_t winner = -1, quad = -1;
  std::array<uint32_t, 4> words{};
  tokens.for_each([&](int32_t id, float scaled, float weight) {
    if (weight < draw.min_p || scaled + 23.0 < best) return;  // No noise reaches 23.
    if (quad != id / 4) {
      quad = id / 4;
      words = philox({uint32_t(quad), draw.position, draw.sequence_index, 0}, draw.seed);
    }
    // The word's leading ones bound its noise, which spares nearly every token the logarithms.
    const uint32_t word = words[id % 4];
    const int ones = __builtin_clzll(uint64_t(~word) << 32 | 1u << 31);
    if (scaled + 0.7 * (ones + 1) < best) return;
    const double score = scaled - logarithm(-logarithm((word + 0.5) * 0x1p-32));
    if (score > best) best = score, winner = id;
  });
  return winner;
}

static int32_t sample(const float* logits, int64_t n, const SamplingParams& draw, Scratch& scratch) {
  Distribution tokens{logits, n, peak_of(logits, n), draw.temperature};
  if (!__builtin_isfinite(tokens.peak)) return -1;
  if (draw.temperature == 0) return find(logits, n, tokens.peak);
  if (draw.top_k && draw.top_k < n) {
    const float last = best_entries(logits, n, draw.top_k, scratch)[draw.top_k - 1].value;
    tokens.floor = std::max(tokens.floor, last);
  }
  if (draw.top_p < 1) tokens.floor = nucleus_floor(tokens, draw.top_p, scratch);
  return gumbel_max(tokens, draw);
}
