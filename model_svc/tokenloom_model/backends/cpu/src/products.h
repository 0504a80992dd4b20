// The ways of multiplying a row of inputs by a panel. Each packs its inputs into 32-bit words, and
// adds one word's products to a register of sums at a time, in order.
#pragma once

#include "panels.h"

constexpr int kStrip = 16;  // Words of one row that lie together in a packed tile.

// Where a row's words go in its tile, which is [words / kStrip][rows][kStrip]: the inner loop then
// reads one stream with fixed offsets.
struct PackedRow {
  char* first;
  int rows;

  template <class Register>
  INLINE void put(int64_t input, Register values) const {
    const int64_t byte = input * (sizeof values / kWidth), strip = kStrip * 4;
    memcpy(first + byte / strip * rows * strip + byte % strip, &values, sizeof values);
  }
};

// An int8 layer's output is its sum times `step`, plus `offset`.
struct RowScale {
  float step, offset;
};

// One chain of fused multiply-adds per output, whichever way the weights are stored.
template <class Weights>
struct FloatProducts {
  using Sums = Vec;
  static constexpr int kInputsPerWord = 1, kBytesPerWord = kPanel * Weights::kBytes;

  static RowScale pack(const Linear& layer, const float* x, PackedRow to) {
    const int64_t inputs = layer.inputs, depth = layer.depth();
    for (int64_t k = 0; k < depth; k += kWidth) to.put(k, load(x + k, inputs - k));
    return {};
  }
  static INLINE Vec weights(const char* panel, int word, int column) {
    return Weights::at(panel, word, column);
  }
  static INLINE Vec add(const char* word, Vec weights, Vec sums) {
    return add_product(splat(read<float>(word)), weights, sums);
  }
};

#if defined(__AVX512F__)
struct Bfloat16Products {
  using Sums = Vec;
  static constexpr int kInputsPerWord = 2, kBytesPerWord = kPanel * 4;

  static RowScale pack(const Linear& layer, const float* x, PackedRow to) {
    for (int64_t k = 0; k < layer.depth(); k += kWidth) {
      to.put(k, round_to_bfloat16(load(x + k, layer.inputs - k)));
    }
    return {};
  }
  static INLINE Ints weights(const char* panel, int word, int column) {
    return read<Ints>(panel + (word * kPanel + column) * 4);
  }
  static INLINE Vec add(const char* word, Ints weights, Vec sums) {
    return add_bfloat16_pair_products(Ints{} + read<int32_t>(word), weights, sums);
  }
};
#endif

// The nearest whole number, for magnitudes below 2^22.
static INLINE Ints nearest(Vec x) {
  const Vec rounder = splat(0x1.8p23f);
  return (Ints)(x + rounder) - (Ints)rounder;
}

// 8-bit weights by 16-bit inputs, which keep the outliers that 8 bits would flatten. A group's sum
// is a whole number that fits 32 bits, so no instruction set can change it.
struct Int8Products {
  using Sums = Ints;
  static constexpr int kInputsPerWord = 2, kBytesPerWord = kPanel * 2;
  static constexpr float kLargest = 32767, kNegligible = 1e-30f;
  static_assert(kGroup * 127. * kLargest < 0x1p31);

  // An input that is not finite makes the offset, and so every output, not finite.
  static RowScale pack(const Linear& layer, const float* x, PackedRow to) {
    const int64_t inputs = layer.inputs, depth = layer.depth();
    const auto input = [&](int64_t k) { return load(x + k, inputs - k); };
    const auto spread = [&](int64_t k) { return input(k) * load(layer.spread + k); };
    Vec peaks = splat(kNegligible);
    for (int64_t k = 0; k < depth; k += kWidth) peaks = max(max(spread(k), -spread(k)), peaks);
    const float peak = largest(peaks), steps = kLargest / peak;
    const float offset = sum(depth, [&](int64_t k) { return input(k) * load(layer.centre + k); });
    for (int64_t k = 0; k < depth; k += kWidth) {
      const Vec scaled = spread(k) * steps;
      to.put(k, __builtin_convertvector(nearest(scaled == scaled ? scaled : Vec{}), Shorts));
    }
    return {peak / kLargest, offset};
  }
  static INLINE Ints weights(const char* panel, int word, int column) {
    return load_byte_pairs(panel + (word * kPanel + column) * 2);
  }
  static INLINE Ints add(const char* word, Ints weights, Ints sums) {
    return add_pair_products(Ints{} + read<int32_t>(word), weights, sums);
  }
};

#if defined(__AVX512F__)
struct VnniProducts : Int8Products {
  static INLINE Ints add(const char* word, Ints weights, Ints sums) {
    return add_pair_products_by_vnni(Ints{} + read<int32_t>(word), weights, sums);
  }
};
#endif

// Calls f with the products that suit the layer.
template <class F>
static INLINE void with_products(const Linear& layer, F f) {
#if defined(__AVX512F__)
  if (layer.form == kInt8 && has_vnni()) return f(VnniProducts());
  if (layer.form == kBfloat16Rounded) return f(Bfloat16Products());
#endif
  if (layer.form == kInt8) return f(Int8Products());
  with_weights(layer, [&](auto weights) { f(FloatProducts<decltype(weights)>()); });
}
