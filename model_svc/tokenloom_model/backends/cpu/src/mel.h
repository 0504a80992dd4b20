// The logarithm of a signal's power in mel bands. backends/mel.py is the specification.
//
// Each element of a register is a frame.
#pragma once

#include "team.h"

constexpr int kWindow = 400, kHop = 160, kHalf = kWindow / 2;

struct MelBank {
  const double *cos, *sin;  // [kHalf + 1][kHalf]
  const int64_t* bins;      // [width][mels]
  const float* weights;     // [width][mels]
  int64_t width, mels;
};

typedef double Doubles __attribute__((vector_size(kWidth * 4)));  // Half of a Vec's frames.

// Adds each bin's squared sum to its power. The sums are exact in any order, so those over the even
// and the odd samples give both a bin and its mirror image.
static void add_squares(const double* table, const Doubles (*folded)[2], Vec* power) {
  constexpr int kBins = kAccumulators / 6, kLast = kHalf / 2;
  for (int first = 0; first <= kLast; first += kBins) {
    Doubles sums[kBins][2][2] = {};  // [bin][parity][half]
    for (int n = 0; n < kHalf; n += 2) {
      UNROLL for (int b = 0; b < kBins; b++) {
        UNROLL for (int i = 0; i < 4; i++) {
          sums[b][i / 2][i % 2] += table[(first + b) * kHalf + n + i / 2] * folded[n + i / 2][i % 2];
        }
      }
    }
    const auto add = [&](int bin, Doubles low, Doubles high) {
      Vec sum;
      for (int i = 0; i < kWidth / 2; i++) sum[i] = low[i], sum[kWidth / 2 + i] = high[i];
      sum *= 0x1p-44f;
      power[bin] += sum * sum;
    };
    UNROLL for (int b = 0; b < kBins; b++) {
      const auto& [even, odd] = sums[b];
      if (first + b <= kLast) add(first + b, even[0] + odd[0], even[1] + odd[1]);
      if (first + b < kLast) add(kHalf - first - b, even[0] - odd[0], even[1] - odd[1]);
    }
  }
}

// For positive, normal numbers.
static INLINE Vec decades(Vec x) {
  constexpr float kRootHalf = 0.7071067811865476;
  const Vec fraction = (Vec)(((Ints)x & 0x007fffff) | 0x3f000000);
  const Vec exponent = __builtin_convertvector(((Ints)x >> 23) - 126, Vec);
  const Vec s = (fraction - kRootHalf) / (fraction + kRootHalf);
  Vec series = {};
  for (int power = 9; power > 0; power -= 2) {
    series = series * (s * s) + float(2.0 / power / 2.302585092994046);
  }
  return series * s + (exponent - 0.5f) * float(0.3010299956639812);
}

// out is [frames][mels].
static void mel_decades(Team& team, const MelBank& bank, const int16_t* signal, int64_t frames,
                        float* out) {
  team.run(ceil_div(frames, kWidth), [&](int64_t task, Scratch& scratch) {
    const int64_t first = task * kWidth, count = std::min<int64_t>(kWidth, frames - first);
    auto* sums = scratch.get<Doubles[2]>(2 * kHalf);
    auto* differences = sums + kHalf;
    for (int lane = 0; lane < kWidth; lane++) {
      const int16_t* frame = signal + (first + std::min<int64_t>(lane, count - 1)) * kHop;
      const int half = lane / (kWidth / 2), i = lane % (kWidth / 2);
      for (int n = 0; n < kHalf; n++) {
        const int early = frame[n + 1], late = frame[kWindow - 1 - n];
        sums[n][half][i] = early + late;
        differences[n][half][i] = early - late;
      }
    }
    Vec power[kHalf + 1] = {};
    add_squares(bank.cos, sums, power);
    add_squares(bank.sin, differences, power);
    for (int64_t mel = 0; mel < bank.mels; mel++) {
      Vec total = {};
      for (int64_t at = mel; at < bank.width * bank.mels; at += bank.mels) {
        total += power[bank.bins[at]] * bank.weights[at];
      }
      const Vec result = decades(max(total, splat(1e-10f)));
      for (int lane = 0; lane < count; lane++) out[(first + lane) * bank.mels + mel] = result[lane];
    }
  });
}
