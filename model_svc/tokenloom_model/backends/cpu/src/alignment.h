// What token times are made from: one head's attention weights, standardised and smoothed.
#pragma once

#include "attention_bands.h"

// queries is [tokens][head_dim] and out is [tokens][length]. The weights are those of attention.h.
template <class T>
static void attention_weights(Team& team, const Cached<T>& layer, int64_t head,
                              const int32_t* blocks, int64_t length, const float* queries,
                              int64_t tokens, float* out) {
  team.run(ceil_div(tokens, kTileQueries), [&](int64_t task, Scratch& scratch) {
    const int64_t first = task * kTileQueries;
    const int count = std::min<int64_t>(kTileQueries, tokens - first);
    QueryTile tile = {};
    for (int q = 0; q < count; q++) tile.query[q] = queries + (first + q) * layer.head_dim;
    tile.blocks = blocks;
    tile.kv_head = head / (layer.heads / layer.kv_heads);
    tile.end = length;
    tile.stride = round_up(length, kSpanTokens) + kLanes;
    tile.scores = scratch.get<float>(count * tile.stride);
    with_constant<kTileQueries>(count, [&](auto Q) { score<Q()>(layer, tile); });
    for (int q = 0; q < count; q++) {
      float *weights = tile.scores + q * tile.stride, *row = out + (first + q) * length;
      const float total = weigh(weights, round_up(length, kBlock), 0, length - 1);
      for (int64_t i = 0; i < length; i += kWidth) {
        store(row + i, load(weights + i) / total, length - i);
      }
    }
  });
}

// Reorders `values`, of which there is an odd number, until the median is in the middle.
template <class Count>
static INLINE Vec median(Vec* values, Count count) {
  for (int last = count - 1; last >= count / 2; last--) {
    for (int i = 0; i < last; i++) {
      const Vec a = values[i], b = values[i + 1];
      values[i] = a < b ? a : b;
      values[i + 1] = max(a, b);
    }
  }
  return values[count / 2];
}

// Ops.add_standardised. total is [rows][columns], and the rows of weights are `stride` apart.
static void add_standardised(Team& team, float* total, int64_t rows, int64_t columns,
                             const float* weights, int64_t stride, int64_t width) {
  constexpr float kLift = 0x1p56f;  // Keeps the squares of the smallest weights from vanishing.
  constexpr int kUsualWidth = 7;
  const int64_t padded = round_up(columns, kWidth);
  float *means = team.shared.get<float>(2 * padded), *scales = means + padded;
  const auto lifted = [&](int64_t r, int64_t c) {
    return load(weights + r * stride + c, columns - c) * kLift;
  };
  team.for_rows(padded / kWidth, rows * kWidth, [&](int64_t index) {
    const int64_t c = index * kWidth;
    Vec mean = {}, squares = {};
    for (int64_t r = 0; r < rows; r++) mean += lifted(r, c);
    mean /= float(rows);
    for (int64_t r = 0; r < rows; r++) squares += (lifted(r, c) - mean) * (lifted(r, c) - mean);
    store(means + c, mean);
    for (int i = 0; i < kWidth; i++) {
      const float variance = squares[i] / rows;
      scales[c + i] = variance > 0 ? 1 / __builtin_sqrtf(variance) : 0;
    }
  });

  if (columns <= width / 2) width = 1;
  const int64_t half = width / 2;
  team.run(rows, [&](int64_t r, Scratch& scratch) {
    Vec* spare = scratch.get<Vec>(width + ceil_div(padded + 2 * half, kWidth));
    float* row = reinterpret_cast<float*>(spare + width) + half;
    for (int64_t c = 0; c < columns; c += kWidth) {
      const Vec score = (lifted(r, c) - load(means + c)) * load(scales + c);
      store(row + c, score == score ? score : Vec{});
    }
    for (int64_t i = 1; i <= half; i++) row[-i] = row[i], row[columns - 1 + i] = row[columns - 1 - i];
    const auto add_medians = [&](Vec* near, auto count) __attribute__((always_inline)) {
      for (int64_t c = 0; c < columns; c += kWidth) {
        for (int i = 0; i < count; i++) near[i] = load(row + c - half + i);
        float* sum = total + r * columns + c;
        store(sum, load(sum, columns - c) + median(near, count), columns - c);
      }
    };
    Vec registers[kUsualWidth];
    if (width == kUsualWidth) add_medians(registers, std::integral_constant<int, kUsualWidth>());
    else add_medians(spare, int(width));
  });
}
