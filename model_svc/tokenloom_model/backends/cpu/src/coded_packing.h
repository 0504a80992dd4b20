// Moves a file's codes and scales into panels. No value changes.
#pragma once

#include "coded_panels.h"

// The order of tokenloom_model.backends.quantised.BLOCK_TYPES.
enum BlockType : int64_t {
  kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ8_0, kQ4_K, kQ5_K, kQ6_K, kIQ4_NL, kIQ4_XS, kMXFP4
};

using Quads = uint32_t[kBlockQuads];

// Each of these is a GGUF type, with kBytes for each 32 inputs or else for each stripe. Given the
// start of a stripe in a row, `read_block` gives one block's codes and writes its scales.

static INLINE uint32_t word_at(const uint8_t* bytes, int index) {
  return read<uint32_t>(bytes + 4 * index);
}

// 16 bytes, whose low halves come before their high halves.
static INLINE void read_nibbles(const uint8_t* bytes, Quads& quads) {
  UNROLL for (int q = 0; q < kBlockQuads; q++) {
    quads[q] = word_at(bytes, q % 4) >> q / 4 * 4 & 15 * kEachByte;
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: a scale, perhaps a minimum, perhaps fifth bits, and nibbles.
template <class C, bool Minimum>
struct SmallBlock {
  using Codes = C;
  static constexpr int kFifths = 2 + 2 * Minimum, kNibbles = kFifths + 4 * (C::kLines == 5);
  static constexpr int kBytes = kNibbles + 16, kStripeBytes = kStripeBlocks * kBytes;

  static INLINE void read_block(const uint8_t* stripe, int b, Quads& quads, ScaleWriter scales) {
    const uint8_t* block = stripe + b * kBytes;
    scales.put_half(b, block);
    if (Minimum) scales.put_half(kStripeBlocks + b, block + 2);
    read_nibbles(block + kNibbles, quads);
    if constexpr (C::kLines == 5) {
      const uint32_t fifths = read<uint32_t>(block + kFifths);
      // The product puts each of four bits at the bottom of a byte.
      UNROLL for (int q = 0; q < kBlockQuads; q++) {
        quads[q] |= ((fifths >> 4 * q & 15) * 0x204081 & kEachByte) << 4;
      }
    }
  }
};

struct Q8Block {
  using Codes = EightBits;
  static constexpr int kBytes = 34, kStripeBytes = kStripeBlocks * kBytes;

  static INLINE void read_block(const uint8_t* stripe, int b, Quads& quads, ScaleWriter scales) {
    scales.put_half(b, stripe + b * kBytes);
    UNROLL for (int q = 0; q < kBlockQuads; q++) {
      quads[q] = word_at(stripe + b * kBytes + 2, q) ^ 128 * kEachByte;
    }
  }
};

struct Mxfp4Block {
  using Codes = Float4;
  static constexpr int kBytes = 17, kStripeBytes = kStripeBlocks * kBytes;

  static INLINE void read_block(const uint8_t* stripe, int b, Quads& quads, ScaleWriter scales) {
    scales.put_byte(0, b, stripe[b * kBytes]);
    read_nibbles(stripe + b * kBytes + 1, quads);
  }
};

// Q4_K and Q5_K: two steps, 12 bytes of scales and minima, perhaps fifth bits, and nibbles.
template <class C>
struct KStripe {
  using Codes = C;
  static constexpr int kNibbles = 16 + 32 * (C::kLines == 5), kStripeBytes = kNibbles + 128;

  static INLINE void read_block(const uint8_t* stripe, int b, Quads& quads, ScaleWriter scales) {
    UNROLL for (int q = 0; q < kBlockQuads; q++) {
      quads[q] = word_at(stripe + kNibbles + b / 2 * 32, q) >> b % 2 * 4 & 15 * kEachByte;
      if (C::kLines == 5) quads[q] |= (word_at(stripe + 16, q) >> b & kEachByte) << 4;
    }
    if (b) return;
    uint8_t numbers[16];
    UNROLL for (int minima = 0; minima < 2; minima++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const uint8_t early = stripe[4 + 4 * minima + i], late = stripe[12 + i] >> 4 * minima & 15;
        numbers[8 * minima + i] = early & 63;
        numbers[8 * minima + 4 + i] = late | early >> 6 << 4;
      }
    }
    uint32_t words[3];
    pack_six_bits(numbers, words);
    for (int i = 0; i < 2; i++) scales.put_half(i, stripe + 2 * i);
    for (int i = 0; i < 3; i++) scales.put_word(2 * kHalfLine, i, words + i);
  }
};

// 128 bytes of nibbles, 64 of their two top bits, 16 of scales, and a step.
struct Q6Stripe {
  using Codes = SixBits;
  static constexpr int kStripeBytes = 210;

  static INLINE void read_block(const uint8_t* stripe, int b, Quads& quads, ScaleWriter scales) {
    const uint8_t *low = stripe + b / 4 * 64 + b % 2 * 32, *high = stripe + 128 + b / 4 * 32;
    UNROLL for (int q = 0; q < kBlockQuads; q++) {
      quads[q] = (word_at(low, q) >> b / 2 % 2 * 4 & 15 * kEachByte) |
                 (word_at(high, q) >> b % 4 * 2 & 3 * kEachByte) << 4;
    }
    if (b) return;
    scales.put_half(0, stripe + 208);
    for (int i = 0; i < 4; i++) scales.put_word(kHalfLine, i, stripe + 192 + 4 * i);
  }
};

// A step, the two top bits of each scale, their four low bits, and nibbles.
struct Iq4XsStripe {
  using Codes = Nonlinear;
  static constexpr int kStripeBytes = 136;

  static INLINE void read_block(const uint8_t* stripe, int b, Quads& quads, ScaleWriter scales) {
    const int high = read<uint16_t>(stripe + 2) >> 2 * b & 3, low = word_at(stripe, 1) >> 4 * b & 15;
    scales.put_half(0, stripe);
    scales.put_byte(kHalfLine, b, (high << 4 | low) - 32);
    read_nibbles(stripe + 8 + 16 * b, quads);
  }
};

template <class F>
static INLINE void with_block_type(int64_t type, F f) {
  switch (type) {
    case kQ4_0: return f(SmallBlock<FourBits, false>());
    case kQ4_1: return f(SmallBlock<FromZero, true>());
    case kQ5_0: return f(SmallBlock<FiveBits, false>());
    case kQ5_1: return f(SmallBlock<FiveBits, true>());
    case kQ8_0: return f(Q8Block());
    case kQ4_K: return f(KStripe<FromZero>());
    case kQ5_K: return f(KStripe<FiveBits>());
    case kQ6_K: return f(Q6Stripe());
    case kIQ4_NL: return f(SmallBlock<Nonlinear, false>());
    case kIQ4_XS: return f(Iq4XsStripe());
    default: return f(Mxfp4Block());
  }
}

// Fills panels of zeros. read_block(row, stripe, block, quads, scales) is called for each of
// `rows` that is not null, by its index.
template <class C, class ReadBlock>
static void pack_codes(Team& team, const Linear& layer, const uint8_t* const* rows,
                       ReadBlock read_block) {
  const CodedPanels<C> panels{layer};
  team.run(layer.panel_count(), [&](int64_t p, Scratch&) {
    for (int column = 0; column < kPanel; column++) {
      for (int64_t s = 0; rows[p * kPanel + column] && s < panels.stripes; s++) {
        char* stripe = panels.stripe(p, s);
        for (int b = 0, blocks = panels.blocks_in(s); b < blocks; b++) {
          Quads quads;
          read_block(p * kPanel + column, s, b, quads, ScaleWriter{stripe, column});
          panels.put_codes(stripe, b, column, quads);
        }
      }
    }
  });
}

static void pack_blocks(Team& team, const Linear& layer, int64_t type, const uint8_t* const* rows) {
  with_block_type(type, [&](auto format) {
    using Format = decltype(format);
    pack_codes<typename Format::Codes>(
        team, layer, rows, [&](int64_t row, int64_t s, int b, Quads& quads, ScaleWriter scales) {
          Format::read_block(rows[row] + s * Format::kStripeBytes, b, quads, scales);
        });
  });
}

// Rows of a byte for each code, with a scale and perhaps a zero for each `size` of them.
static void pack_groups(Team& team, const Linear& layer, int64_t size, const uint8_t* const* rows,
                        const float* const* scales, const uint8_t* const* zeros) {
  const int floats = kStripeBlocks / layer.blocks_per_scale;
  const auto read_block = [&](int64_t row, int64_t s, int b, Quads& quads, ScaleWriter writer) {
    const int64_t first = s * kStripeInputs + b * kBlockInputs, left = layer.inputs - first;
    if (left >= kBlockInputs) memcpy(quads, rows[row] + first, kBlockInputs);
    else memcpy(memset(quads, 0, kBlockInputs), rows[row] + first, left);
    if (b & (layer.blocks_per_scale - 1)) return;
    const int index = b / layer.blocks_per_scale;
    writer.put_word(0, index, scales[row] + first / size);
    if (zeros) writer.put_byte(floats * kWordLine, index, zeros[row][first / size]);
  };
  if (layer.codes != kEightBits) pack_codes<FourBits>(team, layer, rows, read_block);
  else pack_codes<EightBits>(team, layer, rows, read_block);
}
