// The ways of multiplying codes by inputs that are rounded to 8 bits, with a scale for each block.
// Each gives the same whole number for the products that share a scale.
//
// A way takes a quad in kSteps steps. Codes are unsigned, so a sum starts from what takes their
// centre off again; `start` is given the sums of the inputs at each place in a quad. `add` is
// told when it is given sums of zero.
#pragma once

#include "products.h"
#include "rotation.h"

// Two 16-bit products at a time, which any processor can do.
struct PairDots {
  static constexpr int kSteps = 2;
  static constexpr bool kSigned = false;
  static INLINE int32_t start(Ints sums, int centre) {
    return -centre * (sums[0] + sums[1] + sums[2] + sums[3]);
  }
  static INLINE Words weights(Words codes, int step, int) { return codes >> 8 * step & 0x00ff00ff; }
  static INLINE Ints add(Words weights, Ints inputs, Ints sums, bool) {
    return add_pair_products(inputs, (Ints)weights, sums);
  }
  static INLINE Ints total(Ints sums) { return sums; }
};

#if defined(__AVX2__)
// Two 16-bit sums in each word. They may wrap around on the way, since they fit in the end.
struct ByteDots : PairDots {
  static constexpr int kSteps = 1;
  template <class C>
  static constexpr bool kFits = 2 * C::kScaleQuads * (C::kCentre ? C::kCentre : 15) * 127 <= INT16_MAX;

  static INLINE int32_t start(Ints sums, int centre) {
    return uint16_t(-centre * (sums[0] + sums[1])) | uint32_t(-centre * (sums[2] + sums[3])) << 16;
  }
  static INLINE Words weights(Words codes, int, int) { return codes; }
  static INLINE Ints add(Words weights, Ints inputs, Ints sums, bool from_zero) {
    return from_zero ? byte_products(weights, inputs) : add_byte_products(weights, inputs, sums);
  }
  static INLINE Ints total(Ints sums) { return sum_pairs(sums); }
};
#endif

#if defined(__AVX512F__)
struct VnniDots : PairDots {
  static constexpr int kSteps = 1;
  static INLINE Words weights(Words codes, int, int) { return codes; }
  static INLINE Ints add(Words weights, Ints inputs, Ints sums, bool) {
    return add_quad_products_by_vnni(weights, inputs, sums);
  }
};
#endif

#if defined(__aarch64__)
// The instruction takes signed bytes, which codes of 8 bits become when their top bit is flipped.
struct ArmDots : PairDots {
  static constexpr int kSteps = 1;
  static constexpr bool kSigned = true;
  static INLINE int32_t start(Ints sums, int centre) { return PairDots::start(sums, centre % 128); }
  static INLINE Words weights(Words codes, int, int centre) {
    return codes ^ (centre & 128) * kEachByte;
  }
  static INLINE Ints add(Words weights, Ints inputs, Ints sums, bool) {
    return add_dot_products(weights, inputs, sums);
  }
};
#endif

// Calls f with the fastest way for codes C.
template <class C, class F>
static INLINE void with_dots(F f) {
#if defined(__AVX512F__)
  if (has_vnni()) return f(VnniDots());
#elif defined(__aarch64__)
  if (has_dot_products()) return f(ArmDots());
#endif
#if defined(__AVX2__)
  f(std::conditional_t<ByteDots::kFits<C>, ByteDots, PairDots>());
#else
  f(PairDots());
#endif
}

// One row's inputs to one block.
template <int Steps>
struct InputBlock {
  int32_t words[kBlockQuads * Steps];
  int32_t starts[2];
  float scale, sum;
};

static INLINE void load_block(const Linear& layer, const float* x, int64_t first,
                              Vec (&block)[kBlockVecs]) {
  float gathered[kBlockInputs];
  const int64_t left = layer.inputs - first;
  const float* from = layer.order ? gathered : x + first;
  for (int i = 0; layer.order && i < kBlockInputs; i++) {
    gathered[i] = i < left ? x[layer.order[first + i]] : 0;
  }
  UNROLL for (int v = 0; v < kBlockVecs; v++) block[v] = load(from + v * kWidth, left - v * kWidth);
  if (!layer.spread) return;
  UNROLL for (int v = 0; v < kBlockVecs; v++) block[v] *= load(layer.spread + first + v * kWidth);
  rotate_block(block);
}

// An input that is not finite makes the scale, and so every output, not finite.
template <class C, class Dots>
static INLINE void round_block(const Vec (&block)[kBlockVecs], InputBlock<Dots::kSteps>& to) {
  constexpr int kScaleVecs = 4 * C::kScaleQuads / kWidth;
  const auto larger = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints sizes = {};
  UNROLL for (Vec each : block) sizes = larger(sizes, (Ints)each & INT32_MAX);
  const Vec peak = (Vec)fold<1>(sizes, larger);
  const Ints negligible = peak < Int8Products::kNegligible;
  const Vec steps = negligible ? Vec{} : 127 / peak;
  to.scale = (negligible ? Vec{} : peak / 127)[0];

  int8_t bytes[kBlockInputs];
  int32_t total = 0;
  UNROLL for (int first = 0; first < kBlockVecs; first += kScaleVecs) {
    Ints sums = {};
    UNROLL for (int v = first; v < first + kScaleVecs; v++) {
      const Vec scaled = block[v] * steps;
      const Ints rounded = nearest(scaled == scaled ? scaled : Vec{});
      store_bytes(bytes + v * kWidth, rounded);
      sums += rounded;
    }
    sums = fold<4>(sums, [](Ints a, Ints b) { return a + b; });
    to.starts[first / kScaleVecs] = Dots::start(sums, C::kCentre);
    total += sums[0] + sums[1] + sums[2] + sums[3];
  }
  to.sum = to.scale * total;
  if constexpr (Dots::kSteps == 1) {
    memcpy(to.words, bytes, sizeof bytes);
  } else {  // Each quad's even inputs, and then its odd ones.
    int16_t pairs[kBlockInputs];
    UNROLL for (int i = 0; i < kBlockInputs; i++) pairs[i] = bytes[i / 4 * 4 + i % 2 * 2 + i / 2 % 2];
    memcpy(to.words, pairs, sizeof pairs);
  }
}
