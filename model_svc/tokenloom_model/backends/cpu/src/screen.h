// The output head for rows that need only their few best logits. An int8 copy estimates them all,
// and only the panels that may hold one of the best are computed in full.
//
// With w = centre + spread * v an output's weights, q the rounded v, u = x * spread and r the
// rounded u, the estimate x.centre + r.q differs from x.w by u.(v - q) + (u - r).q. By the
// Cauchy-Schwarz inequality that is at most |u| |v - q| + |u - r| (|v| + |v - q|). Float32 rounding
// in the estimate and in the full sum adds at most (n + 16) 2^-23 (|x.centre| + |u| |v|) for n
// inputs, with the first product taken over magnitudes.
#pragma once

#include "linear.h"
#include "logits.h"

// The most by which one row's estimates can differ from its logits.
class ErrorBound {
 public:
  ErrorBound(const Linear& copy, const float* x) : lengths_(copy.lengths) {
    const int64_t n = copy.inputs;
    const auto magnitude = [&](const float* factors, int64_t k) {
      const Vec product = load(x + k, n - k) * load(factors + k);
      return max(product, -product);
    };
    const auto square = [&](int64_t k) { return magnitude(copy.spread, k) * magnitude(copy.spread, k); };
    // The floors cover underflow.
    const float length = __builtin_sqrtf(sum(n, square) + 1e-30f), rounding = (n + 16) * 0x1p-23f;
    const float input_error = 0.51f * __builtin_sqrtf(n) * length / Int8Products::kLargest;
    const float centred = sum(n, [&](int64_t k) { return magnitude(copy.centre, k); });
    per_length_ = kMargin * (input_error + rounding * length);
    per_error_ = kMargin * length + per_length_;
    constant_ = kMargin * rounding * centred + 1e-30f;
  }

  // Infinite where a sum might overflow or a number is not finite.
  float in_panel(int64_t p) const {
    const float bound = per_error_ * lengths_[2 * p] + per_length_ * lengths_[2 * p + 1] + constant_;
    return bound < 1e20f ? bound : kInfinity;
  }

 private:
  static constexpr float kMargin = 1.02f;  // Covers rounding in the bound itself.
  const float* lengths_;
  float per_error_, per_length_, constant_;
};

// Marks the panels whose logits might reach the least that the row's `best` best estimates allow.
static void mark_panels(const Linear& copy, const float* x, const float* estimates, int64_t best,
                        bool* marks, Scratch& scratch) {
  const ErrorBound bound(copy, x);
  const int64_t n = copy.outputs;
  best = std::min(best, n);
  const Entry* leaders = best_entries(estimates, n, best, scratch);
  float bar = kInfinity;
  for (const Entry* each = leaders; each < leaders + best; each++) {
    const float error = bound.in_panel(each->id / kPanel);
    bar = std::min(bar, error == kInfinity ? -kInfinity : each->value - error);
  }
  for (int64_t p = 0; p < copy.panel_count(); p++) {
    const float error = bound.in_panel(p);
    Ints reaches = {};
    UNROLL for (int i = 0; i < kPanel; i += kWidth) {
      const int64_t id = p * kPanel + i;
      reaches |= ~(load(estimates + id, n - id, -kInfinity) + error < bar);
    }
    marks[p] = any(reaches);
  }
}

// Row r's best[r] best logits, and any that tie with the last of them, come out as from linear().
// The rest come out lower than those. The head has no bias and is not gated.
static void screened_head(Team& team, const Linear& head, const Linear& copy, const float* x,
                          int64_t rows, const int32_t* best, float* out) {
  linear(team, copy, x, rows, kIdentity, nullptr, out);
  const int64_t panels = head.panel_count(), depth = head.depth();
  float* packed = team.shared.get<float>(rows * depth + ceil_div(rows * panels, 4));
  bool* marks = reinterpret_cast<bool*>(packed + rows * depth);
  team.run(rows, [&](int64_t r, Scratch& scratch) {
    const float* row = x + r * head.inputs;
    mark_panels(copy, row, out + r * head.outputs, best[r], marks + r * panels, scratch);
    FloatProducts<Float32Weights>::pack(head, row, {reinterpret_cast<char*>(packed + r * depth), 1});
  });

  std::vector<int32_t> wanted;
  for (int64_t p = 0; p < panels; p++) {
    bool marked = false;
    for (int64_t r = 0; r < rows; r++) marked |= marks[r * panels + p];
    if (marked) wanted.push_back(p);
  }
  team.run(wanted.size(), [&](int64_t index, Scratch&) {
    const int64_t p = wanted[index];
    alignas(64) float sums[kPanel];
    for (int64_t r = 0; r < rows; r++) {
      if (!marks[r * panels + p]) continue;
      const char* row = reinterpret_cast<char*>(packed + r * depth);
      const Tile tile{row, depth, head.panel(p), nullptr, sums, false};
      Lookahead none{};
      with_weights(head, [&](auto weights) {
        multiply<FloatProducts<decltype(weights)>, 1, true>(tile, none);
      });
      finish(head, p, sums, {}, kIdentity, nullptr, out + r * head.outputs);
    }
  });
}
