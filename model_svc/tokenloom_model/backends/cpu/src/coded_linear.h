// The linear layer on coded weights. Block by block, an output adds a whole-number sum times its
// two scales, and then any offset times its inputs' sum: one chain of fused multiply-adds,
// whatever the tiling, the batch and the threads.
#pragma once

#include <utility>

#include "coded_products.h"
#include "linear.h"

constexpr int kCodedRows = kHasFma ? 6 : 2;
constexpr int kCodedVecs = kWidth == 4 ? 4 : 2;
constexpr int kCodedSlabRows = 132;

// Codes that have been unpacked to a byte each. Only kSigned ways need their very centre.
template <int ScaleQuads, int Centre>
struct Unpacked : EightBits {
  static constexpr int kScaleQuads = ScaleQuads, kCentre = Centre;
};

template <class C>
__attribute__((noinline)) static void unpack_codes(const char* codes, int blocks, char* to) {
  float* floats = reinterpret_cast<float*>(to);
  for (int b = 0; b < blocks; b++, codes += C::kLines * kWordLine) {
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kWidth) {
      UNROLL for (int quad = 0; quad < kBlockQuads; quad++) {
        store(floats + (b * kBlockQuads + quad) * kPanel + column, (Vec)C::at(codes, quad, column));
      }
    }
  }
}

template <int Steps>
struct CodedTile {
  const InputBlock<Steps>* x;  // [blocks][rows]
  int blocks;
  const char* codes;
  const StripeScales* scales;
  bool has_offsets;
  float* sums;  // [rows][kPanel]
};

// Fetches `lines_per_strip` lines with each block.
template <class C, class Dots, int Rows>
__attribute__((noinline)) static void add_codes(const CodedTile<Dots::kSteps> tile,
                                                Lookahead& lookahead) {
  constexpr int kBlockScales = kBlockQuads / C::kScaleQuads;
  const char* next = lookahead.next;
  const int lines = lookahead.lines_per_strip;
  const auto* x = tile.x;
  const char* codes = tile.codes;
  for (int b = 0; b < tile.blocks; b++, x += Rows, codes += C::kLines * kWordLine) {
    for (int i = 0; i < lines; i++, next += 64) prefetch_to_l1(next);
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kCodedVecs * kWidth) {
      UNROLL for (int part = 0; part < kBlockScales; part++) {
        // Or the compiler would load the inputs once for all columns, and keep them on the stack.
        asm volatile("" : "+r"(x));
        Ints sums[Rows][kCodedVecs];
        UNROLL for (int r = 0; r < Rows; r++) {
          UNROLL for (Ints& sum : sums[r]) sum = Ints{} + (C::kCentre ? x[r].starts[part] : 0);
        }
        UNROLL for (int i = 0; i < C::kScaleQuads * Dots::kSteps; i++) {
          const int word = part * C::kScaleQuads * Dots::kSteps + i;
          if (Rows * kCodedVecs > kAccumulators - 4) asm volatile("" : "+r"(codes));
          Words weights[kCodedVecs];
          UNROLL for (int v = 0; v < kCodedVecs; v++) {
            const Words quad = C::at(codes, word / Dots::kSteps, column + v * kWidth);
            weights[v] = Dots::weights(quad, word % Dots::kSteps, C::kCentre);
          }
          UNROLL for (int r = 0; r < Rows; r++) {
            const Ints inputs = Ints{} + x[r].words[word];
            UNROLL for (int v = 0; v < kCodedVecs; v++) {
              sums[r][v] = Dots::add(weights[v], inputs, sums[r][v], !C::kCentre && !i);
            }
          }
        }
        const float* scales = tile.scales->scales[b * kBlockScales + part] + column;
        const float* offsets = tile.scales->offsets[b] + column;
        const auto add_to_totals = [&](bool with_offsets) __attribute__((always_inline)) {
          UNROLL for (int r = 0; r < Rows; r++) {
            const Vec input_scale = splat(x[r].scale), input_sum = splat(x[r].sum);
            UNROLL for (int v = 0; v < kCodedVecs; v++) {
              float* total = tile.sums + r * kPanel + column + v * kWidth;
              const Vec scale = load(scales + v * kWidth) * input_scale;
              const Vec sum = fma(to_floats(Dots::total(sums[r][v])), scale, load(total));
              store(total, with_offsets ? fma(load(offsets + v * kWidth), input_sum, sum) : sum);
            }
          }
        };
        if (!C::kCentre || (kBlockScales == 1 && tile.has_offsets)) add_to_totals(true);
        else add_to_totals(false);
      }
    }
  }
  lookahead.next = next;
}

__attribute__((noinline)) static void finish_rows(const Linear& layer, int64_t panel,
                                                  const float* sums, int64_t rows, int activation,
                                                  const float* residual, float* out) {
  for (int64_t r = 0; r < rows; r++) {
    finish(layer, panel, sums + r * kPanel, {}, activation,
           residual ? residual + r * layer.outputs : nullptr, out + r * layer.outputs);
  }
}

template <class C, class Dots>
static void coded_slab(Team& team, const Linear& layer, const float* x, int64_t rows, int activation,
                       const float* residual, float* out) {
  using Block = InputBlock<Dots::kSteps>;
  using Bytes = Unpacked<C::kScaleQuads, Dots::kSigned ? C::kCentre : !!C::kCentre>;
  constexpr bool kOnlyBytes = C::kLines == 8 || Dots::kSteps > 1;  // Unpacking is the lesser part.
  const CodedPanels<C> panels{layer};
  const Tiling tiles(rows, kCodedRows);
  int firsts[kCodedSlabRows / kCodedRows + 1];
  for (int t = 0; t <= tiles.count; t++) firsts[t] = tiles.first(t);

  Block* rounded = team.shared.get<Block>(rows * panels.blocks);  // [stripes][tiles][blocks][rows]
  const auto inputs_of = [&](int64_t stripe, int t) {
    return rounded + stripe * kStripeBlocks * rows + firsts[t] * panels.blocks_in(stripe);
  };
  team.for_rows(tiles.count * panels.stripes, firsts[1] * kStripeInputs, [&](int64_t task) {
    const int64_t t = task / panels.stripes, stripe = task % panels.stripes;
    Block* to = inputs_of(stripe, t);
    for (int b = 0; b < panels.blocks_in(stripe); b++) {
      for (int r = firsts[t]; r < firsts[t + 1]; r++) {
        Vec block[kBlockVecs];
        load_block(layer, x + r * layer.inputs, stripe * kStripeInputs + b * kBlockInputs, block);
        round_block<C, Dots>(block, *to++);
      }
    }
  });

  constexpr int kUnpackFromTiles = C::kLines == 5 ? 3 : 6;  // So many do better to share the work.
  const bool unpacks = C::kLines < 8 && (kOnlyBytes || tiles.count >= kUnpackFromTiles);
  const int lines = ceil_div(panels.stripe_bytes / 64, kStripeBlocks * tiles.count);
  team.run_share(layer.panel_count(), [&](int64_t p, Scratch&) {
    alignas(64) float sums[kCodedSlabRows * kPanel];
    alignas(64) char bytes[kStripeBlocks * kBlockQuads * kWordLine];
    StripeScales scales;
    std::fill_n(sums, rows * kPanel, 0.f);
    for (int64_t s = 0; s < panels.stripes; s++) {
      const char* stripe = panels.stripe(p, s);
      CodedTile<Dots::kSteps> tile{nullptr, panels.blocks_in(s), stripe + panels.scale_bytes,
                                   &scales, panels.has_offsets, nullptr};
      panels.read_scales(stripe, 0, kPanel, scales);
      if (unpacks) unpack_codes<C>(std::exchange(tile.codes, bytes), tile.blocks, bytes);
      const char* ahead = stripe + panels.stripe_bytes / 128 * 192;  // A stripe and a half.
      Lookahead lookahead{ahead, lines};
      for (int t = 0; t < tiles.count; t++) {
        tile.x = inputs_of(s, t);
        tile.sums = sums + firsts[t] * kPanel;
        if (lookahead.next >= ahead + panels.stripe_bytes) lookahead.lines_per_strip = 0;
        with_constant<kCodedRows>(firsts[t + 1] - firsts[t], [&](auto Rows) {
          if (unpacks) add_codes<Bytes, Dots, Rows()>(tile, lookahead);
          else add_codes<std::conditional_t<kOnlyBytes, Bytes, C>, Dots, Rows()>(tile, lookahead);
        });
      }
    }
    finish_rows(layer, p, sums, rows, activation, residual, out);
  });
}

static void coded_linear(Team& team, const Linear& layer, const float* x, int64_t rows,
                         int activation, const float* residual, float* out) {
  const int64_t slab =
      rows ? round_up(ceil_div(rows, ceil_div(rows, kCodedSlabRows)), kCodedRows) : 0;
  with_codes(layer, [&](auto codes) {
    with_dots<decltype(codes)>([&](auto dots) {
      for (int64_t first = 0; first < rows; first += slab) {
        const int64_t offset = first * layer.outputs;
        coded_slab<decltype(codes), decltype(dots)>(
            team, layer, x + first * layer.inputs, std::min(slab, rows - first), activation,
            residual ? residual + offset : nullptr, out + offset);
      }
    });
  });
}

static void any_linear(Team& team, const Linear& layer, const float* x, int64_t rows, int activation,
                       const float* residual, float* out) {
  (layer.form == kCoded ? coded_linear : linear)(team, layer, x, rows, activation, residual, out);
}

// As `read_output`.
template <class C>
static void read_coded_output(const CodedPanels<C>& panels, int64_t output, float* out) {
  const Linear& layer = panels.layer;
  const int column = output % kPanel, lane = column % kWidth;
  StripeScales scales;
  for (int64_t b = 0; b < panels.blocks; b++) {
    const char* stripe = panels.stripe(output / kPanel, b / kStripeBlocks);
    const int block = b % kStripeBlocks;
    if (!block) panels.read_scales(stripe, column - lane, column + 1, scales);
    float values[kBlockInputs];
    UNROLL for (int quad = 0; quad < kBlockQuads; quad++) {
      const char* codes = stripe + panels.scale_bytes + block * panels.kBlockBytes;
      const uint32_t four = C::at(codes, quad, column - lane)[lane];
      const float scale = scales.scales[(block * kBlockQuads + quad) / C::kScaleQuads][column];
      const float offset = panels.has_offsets ? scales.offsets[block][column] : 0;
      UNROLL for (int i = 0; i < 4; i++) {
        values[4 * quad + i] = scale * (int(four >> 8 * i & 255) - C::kCentre) + offset;
      }
    }
    const int64_t first = b * kBlockInputs;
    if (layer.spread) {
      Vec turned[kBlockVecs];
      memcpy(turned, values, sizeof values);
      rotate_block(turned);
      UNROLL for (int v = 0; v < kBlockVecs; v++) {
        store(values + v * kWidth, turned[v] * load(layer.spread + first + v * kWidth));
      }
    }
    for (int64_t k = first; k < std::min(first + kBlockInputs, layer.inputs); k++) {
      out[layer.order ? layer.order[k] : k] = values[k - first];
    }
  }
}
