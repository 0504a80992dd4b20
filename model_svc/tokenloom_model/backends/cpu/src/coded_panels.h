// How weights of 4 to 8 bits lie in memory. Exported models hold these bytes, so they are frozen.
//
// A weight is scale * (code - centre) + offset. A block is 32 inputs, and a stripe is 8 blocks. A
// panel is its stripes end to end, each its scales and then its blocks' codes; the last may have
// fewer blocks. Everything is in lines that hold one half or one 32-bit word for each of the
// panel's outputs. A word of codes is for quads: four inputs in a row, one in each byte.
#pragma once

#include "panels.h"

constexpr int kBlockInputs = 32, kBlockQuads = 8, kStripeBlocks = 8;
constexpr int kStripeInputs = kStripeBlocks * kBlockInputs;
constexpr int kWordLine = kPanel * 4, kHalfLine = kPanel * 2;  // In bytes.
constexpr uint32_t kEachByte = 0x01010101;

// The values of tokenloom_model.backends.cpu.coded.Codes.
enum Codes : int64_t { kFourBits, kFiveBits, kSixBits, kEightBits, kNonlinear, kFloat4, kFromZero };

// The values of tokenloom_model.backends.cpu.coded.Scaling, each with a stripe's lines. A minimum
// is the weight that code 0 stands for.
enum Scaling : int64_t {
  kHalves,           // 8 of halves.
  kHalvesAndMinima,  // The same, and 8 of halves that are minima.
  kNested,           // One of halves, times signed bytes in lines of words.
  kNestedAndMinima,  // Two of halves, times 8 scales and 8 negated minima. See `six_bits`.
  kPowers,           // 2 of words whose bytes are exponents, from 2^-128 on.
  kFloats,           // One of floats for each `blocks_per_scale` blocks.
  kFloatsAndZeros,   // The same, and lines of words whose bytes are the codes that stand for 0.
};

static INLINE Words words_at(const char* lines, int line, int column) {
  return read<Words>(lines + line * kWordLine + column * 4);
}

// Each of these has a block's codes in kLines lines, with a scale for each kScaleQuads quads. `at`
// reads a quad for a register of outputs, and `pack` makes the lines of one output or a register.

struct FourBits {
  static constexpr int kLines = 4, kCentre = 8, kScaleQuads = 8;
  static INLINE Words at(const char* block, int quad, int column) {
    return words_at(block, quad / 2, column) >> quad % 2 * 4 & 15 * kEachByte;
  }
  template <class Word>
  static INLINE void pack(const Word* quads, Word* lines) {
    constexpr uint32_t kLow = 15 * kEachByte;
    UNROLL for (int i = 0; i < 4; i++) {
      lines[i] = (quads[2 * i] & kLow) | (quads[2 * i + 1] & kLow) << 4;
    }
  }
};

// Four bits whose offsets make a centre needless.
struct FromZero : FourBits {
  static constexpr int kCentre = 0;
};

// The last line has quad q's fifth bits at bit q.
struct FiveBits {
  static constexpr int kLines = 5, kCentre = 16, kScaleQuads = 8;
  static INLINE Words at(const char* block, int quad, int column) {
    const Words fifth = words_at(block, 4, column);
    const Words moved = quad < 4 ? fifth << (4 - quad) : fifth >> (quad - 4);
    return FourBits::at(block, quad, column) | (moved & 16 * kEachByte);
  }
  template <class Word>
  static INLINE void pack(const Word* quads, Word* lines) {
    FourBits::pack(quads, lines);
    lines[4] = Word{};
    UNROLL for (int q = 0; q < kBlockQuads; q++) lines[4] |= (quads[q] >> 4 & kEachByte) << q;
  }
};

// Three lines hold three quads, and in their top bits a fourth.
struct SixBits {
  static constexpr int kLines = 6, kCentre = 32, kScaleQuads = 4;
  static INLINE Words at(const char* block, int quad, int column) {
    const auto line = [&](int i) { return words_at(block, quad / 4 * 3 + i, column); };
    if (quad % 4 < 3) return line(quad % 4) & 63 * kEachByte;
    return (line(0) >> 6 & 3 * kEachByte) | (line(1) >> 4 & 12 * kEachByte) |
           (line(2) >> 2 & 48 * kEachByte);
  }
  template <class Word>
  static INLINE void pack(const Word* quads, Word* lines) {
    UNROLL for (int i = 0; i < kLines; i++) {
      const Word* four = quads + i / 3 * 4;
      lines[i] = four[i % 3] | (four[3] >> i % 3 * 2 & 3 * kEachByte) << 6;
    }
  }
};

struct EightBits {
  static constexpr int kLines = 8, kCentre = 128, kScaleQuads = 8;
  static INLINE Words at(const char* block, int quad, int column) {
    return words_at(block, quad, column);
  }
  template <class Word>
  static INLINE void pack(const Word* quads, Word* lines) {
    std::copy_n(quads, kLines, lines);
  }
};

// Four bits choose a code from a table: that of IQ4_NL and IQ4_XS.
struct Nonlinear : FourBits {
  static constexpr int kCentre = 128;
  static constexpr uint8_t kTable[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                         129, 141, 153, 166, 181, 197, 217, 241};
  static INLINE Words at(const char* block, int quad, int column) {
    return look_up(kTable, FourBits::at(block, quad, column));
  }
};

// The same for E2M1 floats, doubled.
struct Float4 : FourBits {
  static constexpr int kCentre = 16;
  static constexpr uint8_t kTable[16] = {16, 17, 18, 19, 20, 22, 24, 28,
                                         16, 15, 14, 13, 12, 10, 8,  4};
  static INLINE Words at(const char* block, int quad, int column) {
    return look_up(kTable, FourBits::at(block, quad, column));
  }
};

template <class F>
static INLINE void with_codes(const Linear& layer, F f) {
  switch (layer.codes) {
    case kFourBits: return f(FourBits());
    case kFiveBits: return f(FiveBits());
    case kSixBits: return f(SixBits());
    case kEightBits: return f(EightBits());
    case kNonlinear: return f(Nonlinear());
    case kFloat4: return f(Float4());
    default: return f(FromZero());
  }
}

// Sixteen numbers of six bits lie in three words: five in each, and the last in their top bits.
template <class Word>
static INLINE Word six_bits(const Word (&words)[3], int index) {
  if (index < 15) return words[index / 5] >> index % 5 * 6 & 63;
  return words[0] >> 30 | words[1] >> 30 << 2 | words[2] >> 30 << 4;
}

static INLINE void pack_six_bits(const uint8_t (&numbers)[16], uint32_t (&words)[3]) {
  UNROLL for (int w = 0; w < 3; w++) {
    words[w] = uint32_t(numbers[15] >> 2 * w) << 30;
    UNROLL for (int i = 0; i < 5; i++) words[w] |= uint32_t(numbers[5 * w + i]) << 6 * i;
  }
}

// A stripe's scales and offsets as floats.
struct StripeScales {
  alignas(64) float scales[2 * kStripeBlocks][kPanel];
  alignas(64) float offsets[kStripeBlocks][kPanel];
};

// Finds the parts of a layer whose codes are C.
template <class C>
struct CodedPanels {
  static constexpr int kBlockBytes = C::kLines * kWordLine;
  static constexpr int kBlockScales = kBlockQuads / C::kScaleQuads;
  static constexpr int kScales = kStripeBlocks * kBlockScales;

  const Linear& layer;
  const int64_t blocks = layer.depth() / kBlockInputs;
  const int64_t stripes = ceil_div(blocks, kStripeBlocks);
  const int floats = kStripeBlocks / layer.blocks_per_scale;  // In a stripe that has them.
  const int64_t scale_bytes = kHalfLine * half_lines();
  const int64_t stripe_bytes = scale_bytes + kStripeBlocks * kBlockBytes;
  const int64_t panel_bytes = stripes * scale_bytes + blocks * kBlockBytes;
  const bool has_offsets = layer.scaling == kHalvesAndMinima || layer.scaling == kNestedAndMinima ||
                           layer.scaling == kFloatsAndZeros;

  int half_lines() const {
    const int zeros = ceil_div(floats, 4);
    const int lines[] = {8, 16, 1 + kScales / 2, 8, 4, 2 * floats, 2 * (floats + zeros)};
    return lines[layer.scaling];
  }
  char* stripe(int64_t panel, int64_t index) const {
    return layer.panels + panel * panel_bytes + index * stripe_bytes;
  }
  int blocks_in(int64_t stripe) const {
    return std::min<int64_t>(kStripeBlocks, blocks - stripe * kStripeBlocks);
  }

  template <class Word>
  INLINE void put_codes(char* stripe, int block, int column, const Word* quads) const {
    Word lines[C::kLines];
    C::pack(quads, lines);
    char* first = stripe + scale_bytes + block * kBlockBytes + column * 4;
    UNROLL for (int i = 0; i < C::kLines; i++) memcpy(first + i * kWordLine, lines + i, sizeof(Word));
  }

  __attribute__((noinline)) void read_scales(const char* stripe, int first, int end,
                                             StripeScales& to) const {
    for (int column = first; column < end; column += kWidth) read_scales(stripe, column, to);
  }

  // Those of a register of outputs.
  INLINE void read_scales(const char* stripe, int column, StripeScales& to) const {
    const auto half = [&](int line) { return load_halves(stripe + line * kHalfLine + column * 2); };
    const auto byte = [&](const char* lines, int i) {  // At the top of each word.
      return words_at(lines, i / 4, column) << (24 - i % 4 * 8);
    };
    const auto put = [&](int i, Vec scale) { store(to.scales[i] + column, scale); };
    const auto put_with_minimum = [&](int i, Vec scale, Vec minimum) {
      put(i, scale);
      store(to.offsets[i] + column, scale * float(C::kCentre) + minimum);
    };
    if (layer.scaling == kHalves) {
      UNROLL for (int i = 0; i < kStripeBlocks; i++) put(i, half(i));
    } else if (layer.scaling == kHalvesAndMinima) {
      UNROLL for (int i = 0; i < kStripeBlocks; i++) put_with_minimum(i, half(i), half(8 + i));
    } else if (layer.scaling == kNested) {
      const Vec step = half(0);
      UNROLL for (int i = 0; i < kScales; i++) {
        put(i, step * to_floats((Ints)byte(stripe + kHalfLine, i) >> 24));
      }
    } else if (layer.scaling == kNestedAndMinima) {
      const Vec step = half(0), down = -half(1);
      const Words words[] = {words_at(stripe, 1, column), words_at(stripe, 2, column),
                             words_at(stripe, 3, column)};
      UNROLL for (int i = 0; i < kStripeBlocks; i++) {
        put_with_minimum(i, step * to_floats((Ints)six_bits(words, i)),
                         down * to_floats((Ints)six_bits(words, 8 + i)));
      }
    } else if (layer.scaling == kPowers) {
      UNROLL for (int i = 0; i < kStripeBlocks; i++) {
        const Words exponent = byte(stripe, i) >> 24;
        put(i, (Vec)(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23));
      }
    } else {
      for (int i = 0, block = 0; i < floats; i++) {
        const Vec scale = (Vec)words_at(stripe, i, column);
        Vec offset = {};
        if (has_offsets) {
          offset = scale * to_floats(C::kCentre - (Ints)(byte(stripe + floats * kWordLine, i) >> 24));
        }
        for (int j = 0; j < layer.blocks_per_scale; j++, block++) {
          put(block, scale);
          store(to.offsets[block] + column, offset);
        }
      }
    }
  }
};

// Writes one output's part of a stripe's scales.
struct ScaleWriter {
  char* stripe;
  int column;

  void put_half(int line, const void* half) const {
    memcpy(stripe + line * kHalfLine + column * 2, half, 2);
  }
  // These count lines of words from `start` bytes into the stripe.
  void put_word(int start, int line, const void* word) const {
    memcpy(stripe + start + line * kWordLine + column * 4, word, 4);
  }
  void put_byte(int start, int index, int value) const {
    stripe[start + index / 4 * kWordLine + column * 4 + index % 4] = char(value);
  }
};
