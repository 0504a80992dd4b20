// What is read from one row of logits.
#pragma once

#include "functions.h"
#include "team.h"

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

// The lowest id whose logit is `value`. There must be one.
static int32_t find(const float* logits, int64_t n, float value) {
  int64_t i = 0;
  while (!any(load(logits + i, n - i, -kInfinity) == value)) i += kWidth;
  while (logits[i] != value) i++;
  return i;
}

// Keeps the scores whose bits are set. A register's bits never span two words.
static void mask(float* scores, int64_t n, const uint8_t* bits) {
  const Ints lanes = (Ints{} + 1) << iota(0);
  for (int64_t i = 0; i < n; i += kWidth) {
    int32_t word;
    memcpy(&word, bits + i / 32 * 4, sizeof word);
    const Ints kept = (lanes & (word >> i % 32)) != 0;
    store(scores + i, kept ? load(scores + i, n - i) : splat(-kInfinity), n - i);
  }
}

// Gives NaNs if the largest logit is not a finite number.
static void log_softmax(const float* logits, int64_t n, float* out) {
  const float peak = peak_of(logits, n);
  if (!__builtin_isfinite(peak)) return std::fill(out, out + n, __builtin_nanf(""));
  const auto shifted = [&](int64_t i) { return load(logits + i, n - i, -kInfinity) - peak; };
  // In runs, because a float that has grown large drops the many tiny terms of a vocabulary.
  constexpr int64_t kRun = 1024;
  double total = 0;
  for (int64_t start = 0; start < n; start += kRun) {
    total += sum(std::min(kRun, n - start), [&](int64_t i) { return exp(shifted(start + i)); });
  }
  const float normaliser = logarithm(total);
  for (int64_t i = 0; i < n; i += kWidth) store(out + i, shifted(i) - normaliser, n - i);
}

struct Entry {
  float value;
  int32_t id;

  // Best first, and of equals the lowest id.
  bool operator<(const Entry& other) const {
    return value > other.value || (value == other.value && id < other.id);
  }
};

// The k best entries, 0 < k <= n, unsorted but for the worst of them, which comes last. A NaN
// counts as minus infinity. Nearly all of the row is passed over a register at a time.
static Entry* best_entries(const float* values, int64_t n, int64_t k, Scratch& scratch) {
  const int64_t capacity = 2 * k + 64;
  Entry* kept = scratch.get<Entry>(capacity + kWidth);
  int64_t count = 0;
  float bar = 0;
  const auto prune = [&] {
    std::nth_element(kept, kept + k - 1, kept + count);
    count = k;
    bar = kept[k - 1].value;
  };
  for (; count < k; count++) {
    kept[count] = {values[count] == values[count] ? values[count] : -kInfinity, int32_t(count)};
  }
  prune();
  for (int64_t i = k; i < n; i += kWidth) {
    if (!any(load(values + i, n - i, -kInfinity) > bar)) continue;
    for (int64_t id = i; id < std::min(n, i + kWidth); id++) {
      if (values[id] > bar) kept[count++] = {values[id], int32_t(id)};
    }
    if (count >= capacity) prune();
  }
  prune();
  return kept;
}

static void top_k(const float* values, int64_t n, int64_t k, int32_t* ids, float* out,
                  Scratch& scratch) {
  Entry* best = best_entries(values, n, k, scratch);
  std::sort(best, best + k);
  for (int64_t i = 0; i < k; i++) ids[i] = best[i].id, out[i] = best[i].value;
}
