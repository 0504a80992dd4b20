// The Hadamard transform of a block of 32, which spreads an outlier over the whole block. Done
// twice, it multiplies by 32.
#pragma once

#include "coded_panels.h"

constexpr int kBlockVecs = kBlockInputs / kWidth;

// Of each element apart, across N registers.
template <int N>
static INLINE void rotate_across(Vec (&v)[N]) {
  UNROLL for (int bit = 1; bit < N; bit *= 2) {
    UNROLL for (int i = 0; i < N; i++) {
      if (i & bit) continue;
      const Vec a = v[i], b = v[i + bit];
      v[i] = a + b, v[i + bit] = a - b;
    }
  }
}

template <int Bit = 1>
static INLINE Vec rotate_within(Vec v) {
  if constexpr (Bit >= kWidth) return v;
  else return rotate_within<2 * Bit>(exchange<Bit>(v) + ((iota(0) & Bit) != 0 ? -v : v));
}

// Of one block that lies in registers end to end.
static INLINE void rotate_block(Vec (&v)[kBlockVecs]) {
  UNROLL for (Vec& each : v) each = rotate_within(each);
  rotate_across(v);
}
