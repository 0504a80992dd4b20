// Rounds a layer's weights to int8, with the same result on every machine.
//
// An input that is huge, as some of GPT-2's are, tends to have weights that are nearly alike. So each
// input's weights are centred and brought to one spread first, and its large part is never rounded.
#pragma once

#include "products.h"

// Which of a register's columns of a panel are outputs rather than padding.
static INLINE Ints real_columns(const Linear& layer, int64_t panel, int column) {
  const int64_t first = panel * layer.outputs_per_panel() + column % layer.outputs_per_panel();
  return iota(0) < int32_t(layer.outputs - first);
}

// For each of kDepthUnit inputs from `first` on, the mean over the outputs of term(weights, input).
template <class Term>
static void average(const Linear& layer, int64_t first, float* means, Term term) {
  float totals[kDepthUnit][kPanel] = {};
  with_weights(layer, [&](auto weights) {
    for (int64_t p = 0; p < layer.panel_count(); p++) {
      for (int k = 0; k < kDepthUnit; k++) {
        for (int column = 0; column < kPanel; column += kWidth) {
          const Vec each = term(weights.at(layer.panel(p), first + k, column), first + k);
          store(totals[k] + column,
                load(totals[k] + column) + (real_columns(layer, p, column) ? each : Vec{}));
        }
      }
    }
  });
  for (int k = 0; k < kDepthUnit; k++) {
    double total = 0;
    for (float each : totals[k]) total += each;
    means[first + k] = total / (layer.outputs * (layer.gated ? 2 : 1));
  }
}

static void quantise_panel(const Linear& from, const Linear& to, int64_t p, Scratch& scratch) {
  const float* weights = widen(from, from.panel(p), from.depth(), scratch);
  Vec worst_error = {}, worst_length = {};
  for (int column = 0; column < kPanel; column += kWidth) {
    Vec errors = {}, lengths = {};  // Squared.
    for (int64_t first = 0; first < to.depth(); first += kGroup) {
      const int count = std::min<int64_t>(kGroup, to.depth() - first);
      Vec values[kGroup], peak = splat(1e-30f);
      for (int i = 0; i < count; i++) {
        const Vec centred = load(weights + (first + i) * kPanel + column) - to.centre[first + i];
        values[i] = real_columns(to, p, column) ? centred / to.spread[first + i] : Vec{};
        peak = max(max(values[i], -values[i]), peak);
      }
      const Vec scale = peak / 127, steps = 127 / peak;
      store(to.panel_scales(p) + first / kGroup * kPanel + column, scale);
      for (int i = 0; i < count; i += 2) {
        Ints bytes[2];
        for (int j = 0; j < 2; j++) {
          const Vec value = values[i + j], scaled = value * steps;
          bytes[j] = nearest(scaled == scaled ? scaled : Vec{});
          const Vec error = value - scale * __builtin_convertvector(bytes[j], Vec);
          errors += error * error;
          lengths += value * value;
        }
        const Shorts pairs = __builtin_convertvector(bytes[1] * 256 | (bytes[0] & 255), Shorts);
        memcpy(to.panel(p) + ((first + i) / 2 * kPanel + column) * 2, &pairs, sizeof pairs);
      }
    }
    worst_error = max(errors, worst_error);
    worst_length = max(lengths, worst_length);
  }
  to.lengths[2 * p] = __builtin_sqrtf(largest(worst_error));
  to.lengths[2 * p + 1] = __builtin_sqrtf(largest(worst_length));
}

// `to` is an int8 layer of the same shape, to be filled in.
static void quantise(Team& team, const Linear& from, const Linear& to) {
  team.run(from.depth() / kDepthUnit, [&](int64_t part, Scratch&) {
    const int64_t first = part * kDepthUnit;
    average(from, first, to.centre, [](Vec weights, int64_t) { return weights; });
    average(from, first, to.spread, [&](Vec weights, int64_t k) {
      return (weights - to.centre[k]) * (weights - to.centre[k]);
    });
    for (int64_t k = first; k < first + kDepthUnit; k++) {
      to.spread[k] = std::max(__builtin_sqrtf(to.spread[k]), 1e-12f);
    }
  });
  team.run(from.panel_count(),
           [&](int64_t p, Scratch& scratch) { quantise_panel(from, to, p, scratch); });
}
