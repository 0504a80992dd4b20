// The gated delta rule, with the short convolution before it. It goes token by token whatever the
// chunk, and a sum is one chain along the keys' dimension, so no chunking can change a bit.
//
// A unit of state is one value head: its matrix as [strips][key_dim][kStateStrip], and then the
// inputs of the last taps - 1 tokens. A strip's columns need nothing of the others.
#pragma once

#include "functions.h"
#include "states.h"

constexpr int kStateStrip = 32;
constexpr int64_t kDeltaSpan = 32;  // Tokens taken past a strip while it is in the first-level cache.

struct DeltaNet {
  StateSlot slot;
  int64_t key_heads, key_dim, value_dim, taps, activation;
  int64_t tiled;             // Value head h has key head h % key_heads, and not that of its group.
  const float* convolution;  // [taps][channels]
  const float* rates;        // [heads], negative
  const float* time_bias;    // [heads]

  int64_t heads() const { return slot.units; }
  int64_t channels() const { return 2 * key_heads * key_dim + heads() * value_dim; }
  int64_t head_channels() const { return 2 * key_dim + value_dim; }  // Its query, key and value.
  int64_t matrix_floats() const { return key_dim * round_up(value_dim, kStateStrip); }

  // Calls f(first channel, place among the head's, count) for its query, key and value.
  template <class F>
  INLINE void for_parts(int64_t head, F f) const {
    const int64_t key_head = tiled ? head % key_heads : head / (heads() / key_heads);
    f(key_head * key_dim, 0, key_dim);
    f((key_heads + key_head) * key_dim, key_dim, key_dim);
    f(2 * key_heads * key_dim + head * value_dim, 2 * key_dim, value_dim);
  }
};

// One token, as one head takes it.
struct DeltaToken {
  const float *query, *key, *value;
  float decay, strength;
};

static INLINE void scale_to_length(float* x, int64_t n, float length) {
  const float square = sum(n, [&](int64_t i) { return load(x + i, n - i) * load(x + i, n - i); });
  const float scale = length / __builtin_sqrtf(square + 1e-6f);
  for (int64_t i = 0; i < n; i += kWidth) store(x + i, load(x + i, n - i) * scale, n - i);
}

// `inputs` is the head's channels for `taps` tokens, and `gates` the last one's two.
static DeltaToken read_token(const DeltaNet& layer, int64_t head, const float* inputs,
                             const float* gates, float* mixed) {
  const int64_t stride = layer.head_channels(), channels = layer.channels(), dim = layer.key_dim;
  layer.for_parts(head, [&](int64_t channel, int64_t place, int64_t count) {
    for (int64_t i = 0; i < count; i += kWidth) {
      Vec y[] = {Vec{}};
      for (int64_t tap = 0; tap < layer.taps; tap++) {
        y[0] = fma(load(layer.convolution + tap * channels + channel + i, count - i),
                   load(inputs + tap * stride + place + i, count - i), y[0]);
      }
      activate(y, layer.activation);
      store(mixed + place + i, y[0], count - i);
    }
  });
  scale_to_length(mixed, dim, 1 / __builtin_sqrtf(dim));
  scale_to_length(mixed + dim, dim, 1);
  const float time = gates[1] + layer.time_bias[head];
  const float softplus = time <= 20 ? logarithm(1. + exp(splat(time))[0]) : time;
  const float decay = exp(splat(layer.rates[head] * softplus))[0];
  return {mixed, mixed + dim, mixed + 2 * dim, decay, 1 / (1 + exp(splat(-gates[0]))[0])};
}

// Takes two registers of a strip's columns through some tokens. One pass over them writes a token's
// update and reads both its output and what the next token's key recalls. `out` may be null.
static void advance_columns(const DeltaNet& layer, const DeltaToken* tokens, int64_t count,
                            int64_t column, const float* from, float* to, float* out) {
  const int64_t dim = layer.key_dim, left = layer.value_dim - column;
  Vec recalled[2] = {};
  for (int64_t k = 0; k < dim; k++) {
    const Vec key = splat(tokens->key[k]);
    UNROLL for (int v = 0; v < 2; v++) {
      recalled[v] = fma(key, load(from + k * kStateStrip + v * kWidth), recalled[v]);
    }
  }
  for (int64_t t = 0; t < count; t++, from = to) {
    const DeltaToken token = tokens[t];
    const float* next_key = tokens[std::min(t + 1, count - 1)].key;
    Vec change[2], read[2] = {};
    UNROLL for (int v = 0; v < 2; v++) {
      const Vec value = load(token.value + column + v * kWidth, left - v * kWidth);
      change[v] = (value - recalled[v] * token.decay) * token.strength;
      recalled[v] = Vec{};
    }
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < dim; k++) {
      const Vec key = splat(token.key[k]), query = splat(token.query[k]), next = splat(next_key[k]);
      UNROLL for (int v = 0; v < 2; v++) {
        const int64_t at = k * kStateStrip + v * kWidth;
        if (!t) prefetch(from + dim * kStateStrip + at);  // The next strip.
        const Vec state = fma(key, change[v], load(from + at) * token.decay);
        store(to + at, state);
        read[v] = fma(query, state, read[v]);
        recalled[v] = fma(next, state, recalled[v]);
      }
    }
    for (int v = 0; out && v < 2; v++) {
      const int64_t at = t * layer.heads() * layer.value_dim + column + v * kWidth;
      store(out + at, read[v], left - v * kWidth);
    }
  }
}

static void advance_head(const DeltaNet& layer, const Segment& segment, int64_t head,
                         const float* qkv, const float* gates, float* out, Scratch& scratch) {
  const int64_t stride = layer.head_channels(), tail = (layer.taps - 1) * stride;
  const int64_t matrix = layer.matrix_floats(), heads = layer.heads();
  float *inputs, *mixed, *unkept;
  scratch.divide([&](auto take) {
    take(inputs, tail + kDeltaSpan * stride), take(mixed, kDeltaSpan * stride), take(unkept, matrix);
  });
  float* to = segment.target ? segment.target : unkept;
  const float* from = segment.source;
  if (from) {
    std::copy_n(from + matrix, tail, inputs);
  } else {
    std::fill_n(inputs, tail, 0.f);
    std::fill_n(to, matrix, 0.f);
    from = to;
  }

  for (int64_t done = 0; done < segment.count; done += kDeltaSpan, from = to) {
    const int64_t count = std::min(kDeltaSpan, segment.count - done), first = segment.first + done;
    float its_gates[kDeltaSpan][2];
    for (int64_t t = 0; t < count; t++) {
      float* own = inputs + tail + t * stride;
      float* logged = segment.log ? segment.log + (done + t) * (stride + 2) : nullptr;
      if (!qkv) {
        std::copy_n(logged, stride, own);
        std::copy_n(logged + stride, 2, its_gates[t]);
        continue;
      }
      layer.for_parts(head, [&](int64_t channel, int64_t place, int64_t size) {
        std::copy_n(qkv + (first + t) * layer.channels() + channel, size, own + place);
      });
      for (int g = 0; g < 2; g++) its_gates[t][g] = gates[((first + t) * 2 + g) * heads + head];
      if (logged) std::copy_n(its_gates[t], 2, std::copy_n(own, stride, logged));
    }
    DeltaToken tokens[kDeltaSpan];
    for (int64_t t = 0; t < count; t++) {
      tokens[t] = read_token(layer, head, inputs + t * stride, its_gates[t], mixed + t * stride);
    }
    float* its_out = out ? out + (first * heads + head) * layer.value_dim : nullptr;
    for (int64_t column = 0; column < layer.value_dim; column += 2 * kWidth) {
      const int64_t at = column / kStateStrip * layer.key_dim * kStateStrip + column % kStateStrip;
      advance_columns(layer, tokens, count, column, from + at, to + at, its_out);
    }
    memmove(inputs, inputs + count * stride, tail * sizeof(float));
  }
  if (!segment.target) return;
  if (from != to) std::copy_n(from, matrix, to);
  std::copy_n(inputs, tail, to + matrix);
}

// qkv is [tokens][channels], gates [tokens][2][heads] and out [tokens][heads][value_dim]. With none
// of the three, the segments' logs are the inputs.
static void delta_net(Team& team, const DeltaNet& layer, const int32_t* table, int64_t segments,
                      int64_t table_width, const float* qkv, const float* gates, float* out) {
  for_segments(team, layer.slot, table, segments, table_width,
               [&](const Segment& segment, int64_t head, Scratch& scratch) {
    advance_head(layer, segment, head, qkv, gates, out, scratch);
  });
}
