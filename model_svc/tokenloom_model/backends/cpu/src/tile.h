// The inner loop of the linear layer: a few rows by one panel, with the sums held in registers.
#pragma once

#include "products.h"

constexpr int kTileRows = kWidth == 16 ? 12 : 6;

// A tile too tall to hold a whole panel's sums in registers takes the panel in two passes.
constexpr int passes(int rows) { return rows * kPanelVecs <= kAccumulators ? 1 : 2; }

// Weights that are needed soon, fetched a few cache lines per strip while the arithmetic runs.
struct Lookahead {
  const char* next;
  int lines_per_strip;
};

// Lines that lie apart, where the processor's own prefetcher does not look. Fetched all at once
// they would stall it, so a tile fetches a few with each strip.
struct ScatteredLines {
  const float* const* next = nullptr;
  const float* const* end = nullptr;
  int per_strip = 0;

  INLINE void fetch_some() {
    for (int i = 0; next < end && i < per_strip; i++) prefetch(*next++);
  }
};

struct Tile {
  const char* x;  // [words / kStrip][rows][kStrip]
  int64_t words;
  const char* panel;
  const float* scales;  // An int8 panel's.
  float* sums;          // [rows][kPanel]
  bool resume;          // Whether the sums go on from what they are.
  ScatteredLines soon = {};
};

// Adds the products of a strip's words from `first` on.
template <class Products, int Words, int Rows, int Vecs>
static INLINE void add_words(typename Products::Sums (&sums)[Rows][Vecs], const char* strip,
                             int first, const char* weights, int column) {
  // Beside the sums, the registers hold the weights or the inputs, whichever are fewer.
  constexpr int kHeld = Rows < Vecs ? 1 : Vecs;
  UNROLL for (int word = 0; word < Words; word++) {
    UNROLL for (int from = 0; from < Vecs; from += kHeld) {
      decltype(Products::weights(weights, 0, 0)) held[kHeld];
      UNROLL for (int v = 0; v < kHeld; v++) {
        held[v] = Products::weights(weights, word, column + (from + v) * kWidth);
      }
      UNROLL for (int r = 0; r < Rows; r++) {
        const char* input = strip + (r * kStrip + first + word) * 4;
        UNROLL for (int v = 0; v < kHeld; v++) {
          sums[r][from + v] = Products::add(input, held[v], sums[r][from + v]);
        }
      }
    }
  }
}

// Unless it is to fetch `Much`, a strip fetches two lines or none.
template <class Products, int Rows, bool Much>
__attribute__((noinline)) static void multiply(const Tile& given, Lookahead& lookahead) {
  const Tile tile = given;  // Passed by value, it would wait for every store before it.
  constexpr int Vecs = kPanelVecs / passes(Rows), kWords = Much ? 2 : 4;
  constexpr bool kGrouped = std::is_base_of_v<Int8Products, Products>;
  const int64_t run = kGrouped ? kGroup / Products::kInputsPerWord : tile.words;
  const char* next = lookahead.next;
  const int lines = lookahead.lines_per_strip;
  ScatteredLines soon = tile.soon;
  for (int column = 0; column < kPanel; column += Vecs * kWidth) {
    const char *weights = tile.panel, *strip = tile.x;
    for (int64_t first = 0, group = 0; first < tile.words; first += run, group++) {
      typename Products::Sums sums[Rows][Vecs] = {};
      if constexpr (!kGrouped) {
        UNROLL for (int r = 0; r < Rows; r++) {
          UNROLL for (int v = 0; v < Vecs; v++) {
            if (tile.resume) sums[r][v] = load(tile.sums + r * kPanel + column + v * kWidth);
          }
        }
      }
      const char* end = tile.x + std::min(first + run, tile.words) * Rows * 4;
      for (; strip < end; strip += Rows * kStrip * 4, next += lines * 64) {
        if (!Much && lines) prefetch(next), prefetch(next + 64);
        if constexpr (2 * Rows > kTileRows) soon.fetch_some();  // A large batch has no others.
        _Pragma("GCC unroll 1") for (int word = 0; word < kStrip; word += kWords) {
          UNROLL for (int i = 0; Much && i < 2 * kWords; i += 2) {
            if (2 * word + i < lines) {
              prefetch(next + (2 * word + i) * 64);
              prefetch(next + (2 * word + i) * 64 + 64);
            }
          }
          if constexpr (Rows == kTileRows && kWidth == 16) {  // The next strip of inputs.
            UNROLL for (int i = 0; i < kWords * Rows * 4; i += 64) {
              prefetch_to_l1(strip + (kStrip + word) * Rows * 4 + i);
            }
          }
          add_words<Products, kWords>(sums, strip, word, weights, column);
          weights += kWords * Products::kBytesPerWord;
        }
      }
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int v = 0; v < Vecs; v++) {
          float* total = tile.sums + r * kPanel + column + v * kWidth;
          if constexpr (kGrouped) {
            const Vec scale = load(tile.scales + group * kPanel + column + v * kWidth);
            const Vec sum = __builtin_convertvector(sums[r][v], Vec);
            store(total, fma(sum, scale, group || tile.resume ? load(total) : Vec{}));
          } else {
            store(total, sums[r][v]);
          }
        }
      }
    }
  }
  lookahead.next = next;
}
