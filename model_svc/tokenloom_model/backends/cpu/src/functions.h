// Elementary functions built from IEEE operations alone, because libm's differ between machines.
#pragma once

#include "simd.h"

// Replaces each x, which must be at most 88, by its exponential. Within two units in the last
// place, and 0 below -80, which keeps denormals out of later products. Each step waits on the one
// before it, so several registers at once go faster than one after another.
template <int N>
INLINE void exp_each(Vec (&x)[N]) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693145752f, kLn2Low = 1.42860677e-6f;
  constexpr float kRounder = 12582912.f;  // 1.5 * 2^23: adding it leaves an integer in the low bits.
  Vec series[N];
  PowerOfTwo powers[N];
  UNROLL for (int i = 0; i < N; i++) {
    const Kept stays = not_below(x[i], -80.f);
    const Vec kept = or_zero(x[i], stays);
    const Vec shifted = fma(kept, splat(kLog2E), splat(kRounder));
    const Vec n = shifted - kRounder;
    x[i] = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), kept));
    powers[i] = PowerOfTwo::of(n, (Ints)shifted, stays);
    series[i] = splat(1.f / 5040);
  }
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  UNROLL for (float c : kTaylor) {
    UNROLL for (int i = 0; i < N; i++) series[i] = fma(series[i], x[i], splat(c));
  }
  UNROLL for (int i = 0; i < N; i++) x[i] = powers[i].times(series[i]);
}

// Saturates above 88.
INLINE Vec exp(Vec x) {
  Vec one[] = {x > 88.f ? splat(88.f) : x};
  exp_each(one);
  return one[0];
}

// The values of tokenloom_model.backends.ops.Activation.
enum Activation { kIdentity, kGeluTanh, kGelu, kSilu, kRelu, kSigmoid, kClampedSilu };
constexpr float kClampSlope = 1.702f, kClampLimit = 7;

INLINE Vec gelu_tanh(Vec x) {
  // (1 + tanh(u)) / 2 is the logistic function of 2u.
  constexpr float kScale = -2 * 0.7978845608f;
  return x / (1.f + exp(x * fma(x * x, splat(kScale * 0.044715f), splat(kScale))));
}

// With erfc by formula 7.1.26 of Abramowitz and Stegun, within 1.5e-7.
template <int N>
INLINE void gelu_each(Vec (&x)[N]) {
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  Vec t[N], bell[N];
  UNROLL for (int i = 0; i < N; i++) {
    const Vec z = max(x[i], -x[i]) * 0.7071067812f;
    t[i] = 1.f / fma(z, splat(0.3275911f), splat(1.f));
    bell[i] = -z * z;
  }
  exp_each(bell);
  UNROLL for (int i = 0; i < N; i++) {
    Vec series = splat(1.061405429f);
    UNROLL for (float c : kTerms) series = fma(series, t[i], splat(c));
    const Vec tail = 0.5f * series * t[i] * bell[i];
    x[i] *= x[i] < 0.f ? tail : 1.f - tail;
  }
}

template <int N>
INLINE void activate(Vec (&x)[N], int activation) {
  if (activation == kGelu) {
    gelu_each(x);
  } else if (activation == kGeluTanh) {
    UNROLL for (Vec& each : x) each = gelu_tanh(each);
  } else if (activation == kSilu) {
    UNROLL for (Vec& each : x) each /= 1.f + exp(-each);
  } else if (activation == kRelu) {
    UNROLL for (Vec& each : x) each = each < 0.f ? Vec{} : each;
  } else if (activation == kSigmoid) {
    UNROLL for (Vec& each : x) each = 1.f / (1.f + exp(-each));
  } else if (activation == kClampedSilu) {
    UNROLL for (Vec& each : x) {
      each = min(splat(kClampLimit), each);
      each /= 1.f + exp(-kClampSlope * each);
    }
  }
}

// What an activated gate multiplies.
INLINE Vec gated_value(Vec x, int activation) {
  if (activation != kClampedSilu) return x;
  return max(splat(-kClampLimit), min(splat(kClampLimit), x)) + 1.f;
}

// cap * tanh(x / cap)
INLINE Vec soft_cap(Vec x, float cap) { return cap - 2 * cap / (1.f + exp(x * (2 / cap))); }

// For a positive, normal x. Within a few units in the last place.
inline double logarithm(double x) {
  constexpr int64_t kRootHalf = 0x3fe6a09e667f3bcd;
  int64_t bits;
  memcpy(&bits, &x, sizeof bits);
  const int64_t exponent = (bits - kRootHalf) >> 52;
  bits -= exponent * (int64_t(1) << 52);
  memcpy(&x, &bits, sizeof x);  // Now in [sqrt(1/2), sqrt(2)).
  const double s = (x - 1) / (x + 1);
  double series = 0;
  for (int k = 21; k > 0; k -= 2) series = series * (s * s) + 1.0 / k;
  return 2 * s * series + exponent * 0.6931471805599453;
}
