// A row's penalties and biases, with the bits of `penalise` in backends/penalties.py.
#pragma once

#include <utility>

#include "team.h"

// Followed by the biased tokens, and then by their biases as doubles. None of it is aligned.
struct __attribute__((packed)) Penalties {
  const int32_t* history;
  int32_t length;
  int32_t biased, prompt_length;  // From here on, as `pack_penalties` writes it.
  float repetition;
  double presence, frequency;

  template <class T>
  T after(int64_t bytes) const {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(this + 1) + bytes, sizeof value);
    return value;
  }
};

static void penalise(float* scores, int64_t n, const Penalties& row, Scratch& scratch) {
  int32_t* counts;  // Twice the times that a token was generated, plus one if it is in the prompt.
  int32_t* seen;    // Each token once.
  scratch.divide([&](auto ask) { ask(counts, n), ask(seen, n + 1); });
  std::fill_n(counts, n, 0);
  const auto known = [&](int32_t token) { return token >= 0 && token < n; };
  const int32_t* history = row.history;
  const int32_t length = row.length, prompt_length = row.prompt_length;
  int32_t distinct = 0;
  for (int32_t i = row.repetition == 1 ? prompt_length : 0; i < length; i++) {
    const int32_t token = history[i];
    if (!known(token)) continue;
    seen[distinct] = token, distinct += !counts[token];
    counts[token] = i < prompt_length ? 1 : counts[token] + 2;
  }

  const auto apply = [&](int32_t token, double bias) {
    const int32_t count = std::exchange(counts[token], 0);
    const double amount = count > 1 ? row.presence + row.frequency * (count >> 1) : 0;
    const float old = scores[token], factor = count ? row.repetition : 1;
    const float moved[] = {old / factor, old * factor};  // A branch on the sign is a coin toss.
    scores[token] = moved[old < 0] - float(amount - bias);
  };
  for (int64_t i = 0; i < row.biased; i++) {
    const int32_t token = row.after<int32_t>(4 * i);
    if (known(token)) apply(token, row.after<double>(4 * row.biased + 8 * i));
  }
  for (int32_t i = 0; i < distinct; i++) apply(seen[i], 0);  // A biased one has no count left.
}
