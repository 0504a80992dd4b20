// Normalisation and rotary embedding of one vector.
#pragma once

#include "simd.h"

static void layer_norm(const float* x, int64_t n, const float* weight, const float* bias, float eps,
                       float* out) {
  const float mean = sum(n, [&](int64_t i) { return load(x + i, n - i); }) / n;
  const auto centred = [&](int64_t i) { return load(x + i, n - i, mean) - mean; };
  const float variance = sum(n, [&](int64_t i) { return centred(i) * centred(i); }) / n;
  const float scale = 1 / __builtin_sqrtf(variance + eps);
  for (int64_t i = 0; i < n; i += kWidth) {
    store(out + i, fma(centred(i) * scale, load(weight + i, n - i), load(bias + i, n - i)), n - i);
  }
}

// out may be x.
static void rms_norm(const float* x, int64_t n, const float* weight, float eps, float* out) {
  const float square = sum(n, [&](int64_t i) { return load(x + i, n - i) * load(x + i, n - i); });
  const float scale = 1 / __builtin_sqrtf(square / n + eps);
  for (int64_t i = 0; i < n; i += kWidth) {
    store(out + i, load(x + i, n - i) * scale * load(weight + i, n - i), n - i);
  }
}

// Turns each pair (x[i], x[i + gap]). angles holds `half` cosines and then `half` sines.
static void rotate(float* x, int64_t half, int64_t gap, const float* angles) {
  for (int64_t i = 0; i < half; i += kWidth) {
    const int64_t left = half - i;
    const Vec a = load(x + i, left), b = load(x + gap + i, left);
    const Vec cos = load(angles + i, left), sin = load(angles + half + i, left);
    store(x + i, a * cos - b * sin, left);
    store(x + gap + i, b * cos + a * sin, left);
  }
}
