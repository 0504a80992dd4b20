// The linear layer. Each output is one chain of fused multiply-adds along the inputs, so tiling,
// batch size and threads cannot change it.
#pragma once

#include "functions.h"
#include "team.h"

constexpr int kPanel = 32;  // Outputs per panel of weights.
constexpr int kStrip = 16;  // Inputs are padded with zeros to a multiple of this.
constexpr int kPanelVecs = kPanel / kWidth;
constexpr int kTileRows = kWidth == 16 ? 12 : 6;
constexpr int kSlabRows = 264;  // Taken past all the panels together, while they stay in cache.

struct Linear {
  const float* panels;  // [outputs / kPanel][depth][kPanel]
  const float* bias;    // [outputs], padded and ordered like the panels; may be null.
  int64_t inputs, outputs;
  int64_t gated;  // A panel holds 16 gates and then the 16 values that they scale.

  int64_t depth() const { return round_up(inputs, kStrip); }
  int64_t outputs_per_panel() const { return gated ? kPanel / 2 : kPanel; }
};

// Cuts the batch into tiles of nearly equal height.
struct Tiling {
  int64_t rows, count;

  explicit Tiling(int64_t rows) : rows(rows), count(ceil_div(rows, kTileRows)) {}
  int64_t first(int64_t tile) const { return rows * tile / count; }
  int height(int64_t tile) const { return first(tile + 1) - first(tile); }
};

// A tile too tall to hold a whole panel's sums in registers takes the panel in two passes.
constexpr int passes(int rows) { return rows * kPanelVecs <= kAccumulators ? 1 : 2; }

// Weights that are needed soon, fetched a few cache lines per strip while the arithmetic runs.
struct Lookahead {
  const char* next;
  int lines_per_strip;
};

template <int Rows, int Vecs>
static INLINE void add_input(Vec (&acc)[Rows][Vecs], const float* inputs, const float* w) {
  Vec weights[Vecs];
  UNROLL for (int v = 0; v < Vecs; v++) weights[v] = load(w + v * kWidth);
  UNROLL for (int r = 0; r < Rows; r++) {
    const Vec input = splat(inputs[r * kStrip]);
    UNROLL for (int v = 0; v < Vecs; v++) acc[r][v] = fma(input, weights[v], acc[r][v]);
  }
}

// x is [depth / kStrip][Rows][kStrip]; sums is [Rows][kPanel].
template <int Rows, bool Fetch>
static void multiply(const float* x, const float* panel, int64_t depth, float* sums,
                     Lookahead& lookahead) {
  constexpr int Vecs = kPanelVecs / passes(Rows);
  const char* next = lookahead.next;
  const int lines = lookahead.lines_per_strip;
  for (int column = 0; column < kPanel; column += Vecs * kWidth) {
    Vec acc[Rows][Vecs] = {};
    const float* w = panel + column;
    for (const float* strip = x; strip < x + depth * Rows; strip += Rows * kStrip) {
      if constexpr (Fetch) {
        _Pragma("GCC unroll 2") for (int k = 0; k < kStrip; k++, w += kPanel) {
          if (2 * k < lines) {
            prefetch(next + k * 128);
            prefetch(next + k * 128 + 64);
          }
          add_input(acc, strip + k, w);
        }
        next += lines * 64;
      } else {
        _Pragma("GCC unroll 4") for (int k = 0; k < kStrip; k++, w += kPanel) {
          add_input(acc, strip + k, w);
        }
      }
    }
    UNROLL for (int r = 0; r < Rows; r++) {
      UNROLL for (int v = 0; v < Vecs; v++) {
        store(sums + r * kPanel + column + v * kWidth, acc[r][v]);
      }
    }
  }
  lookahead.next = next;
}

// Lays a tile's rows side by side, so that the inner loop reads one stream with fixed offsets.
static void pack_tile(const float* x, int rows, int64_t inputs, float* to) {
  for (int64_t k = 0; k < inputs; k += kStrip) {
    for (int r = 0; r < rows; r++) {
      for (int64_t i = k; i < k + kStrip; i += kWidth, to += kWidth) {
        store(to, load(x + r * inputs + i, inputs - i));
      }
    }
  }
}

// Applies bias, activation, gate and residual to one row of one panel.
static INLINE void finish(const Linear& layer, int64_t panel, const float* sums, int activation,
                          const float* residual, float* out) {
  const auto biased = [&](int i) {
    return layer.bias ? load(sums + i) + load(layer.bias + panel * kPanel + i) : load(sums + i);
  };
  for (int i = 0; i < layer.outputs_per_panel(); i += kWidth) {
    const int64_t column = panel * layer.outputs_per_panel() + i, left = layer.outputs - column;
    Vec y = activate(biased(i), activation);
    if (layer.gated) y *= biased(i + kPanel / 2);
    if (residual) y += load(residual + column, left);
    store(out + column, y, left);
  }
}

// A panel's outputs lie a row apart, where the processor's own prefetcher does not look.
static INLINE void fetch_outputs(const Linear& layer, int64_t panel, const float* first_row) {
  for (int r = 0; r < kTileRows; r++) {
    const float* row = first_row + r * layer.outputs + panel * layer.outputs_per_panel();
    for (int i = 0; i < layer.outputs_per_panel(); i += kLanes) prefetch(row + i);
  }
}

static void linear_slab(Team& team, const Linear& layer, const float* x, int64_t rows,
                        int activation, const float* residual, float* out) {
  const int64_t depth = layer.depth();
  const Tiling tiles(rows);
  float* packed = team.shared.get<float>(rows * depth);
  team.for_rows(tiles.count, tiles.height(0) * depth, [&](int64_t tile) {
    const int64_t first = tiles.first(tile);
    pack_tile(x + first * layer.inputs, tiles.height(tile), layer.inputs, packed + first * depth);
  });

  // A single pass is bound by memory and fetches just ahead of itself. Several passes share the
  // fetching of the next panel, so that memory stays busy through all of them.
  const int64_t all_passes = tiles.count * passes(tiles.height(0));
  const int64_t distance = all_passes == 1 ? 1024 : depth * kPanel;
  // With only a few rows, the processor's own prefetcher does better left alone.
  const int lines_per_strip = rows <= 4 && all_passes == 1 ? 0 : 2 * ceil_div(kStrip, all_passes);

  team.run(ceil_div(layer.outputs, layer.outputs_per_panel()), [&](int64_t p, Scratch&) {
    const float* panel = layer.panels + p * depth * kPanel;
    const char* end = reinterpret_cast<const char*>(panel + distance + depth * kPanel);
    Lookahead lookahead{reinterpret_cast<const char*>(panel + distance), lines_per_strip};
    alignas(64) float sums[kTileRows * kPanel];
    for (int64_t tile = 0; tile < tiles.count; tile++) {
      const int64_t first = tiles.first(tile);
      const int height = tiles.height(tile);
      if (lookahead.next >= end) lookahead.lines_per_strip = 0;
      if (height == kTileRows && !lookahead.lines_per_strip) {  // Most tiles of a large batch.
        fetch_outputs(layer, p, out + first * layer.outputs);
        if (residual) fetch_outputs(layer, p, residual + first * layer.outputs);
        multiply<kTileRows, false>(packed + first * depth, panel, depth, sums, lookahead);
      } else {
        with_constant<kTileRows>(height, [&](auto Rows) {
          multiply<Rows(), true>(packed + first * depth, panel, depth, sums, lookahead);
        });
      }
      for (int r = 0; r < height; r++) {
        const int64_t offset = (first + r) * layer.outputs;
        finish(layer, p, sums + r * kPanel, activation, residual ? residual + offset : nullptr,
               out + offset);
      }
    }
  });
}

static void linear(Team& team, const Linear& layer, const float* x, int64_t rows, int activation,
                   const float* residual, float* out) {
  const int64_t slab = rows ? round_up(ceil_div(rows, ceil_div(rows, kSlabRows)), kTileRows) : 0;
  for (int64_t first = 0; first < rows; first += slab) {
    const int64_t offset = first * layer.outputs;
    linear_slab(team, layer, x + first * layer.inputs, std::min(slab, rows - first), activation,
                residual ? residual + offset : nullptr, out + offset);
  }
}

// Reads rows of the weight back out of its panels, so that a tied embedding is stored once.
static void embed(Team& team, const Linear& table, const int32_t* ids, int64_t count, float* out) {
  team.for_rows(count, table.inputs * kLanes, [&](int64_t i) {
    const float* column = table.panels + ids[i] / kPanel * table.depth() * kPanel + ids[i] % kPanel;
    for (int64_t k = 0; k < table.inputs; k++) out[i * table.inputs + k] = column[k * kPanel];
  });
}
