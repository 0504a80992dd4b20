// What is read from one row of logits.
#pragma once

#include "functions.h"

// The largest logit, or NaN if any is NaN.
static float peak_of(const float* logits, int64_t n) {
  Vec best = splat(-kInfinity);
  Ints broken = {};
  for (int64_t i = 0; i < n; i += kWidth) {
    const Vec v = load(logits + i, n - i, -kInfinity);
    best = max(best, v);
    broken |= v != v;
  }
  return any(broken) ? __builtin_nanf("") : largest(best);
}

// The lowest id with the largest logit, or -1 if that logit is not a finite number.
static int32_t argmax(const float* logits, int64_t n) {
  const float peak = peak_of(logits, n);
  if (!__builtin_isfinite(peak)) return -1;
  int64_t i = 0;
  while (!any(load(logits + i, n - i, -kInfinity) == peak)) i += kWidth;
  while (logits[i] != peak) i++;
  return i;
}
