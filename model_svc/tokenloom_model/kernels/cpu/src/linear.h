// The linear layer. Each output is summed along the inputs in one order, so tiling, batch size and
// threads cannot change it.
#pragma once

#include "functions.h"
#include "tile.h"

constexpr int kSlabRows = 264;  // Taken past all the panels together, while they stay in cache.

// Cuts the batch into tiles of nearly equal height.
struct Tiling {
  int64_t rows, count;

  explicit Tiling(int64_t rows) : rows(rows), count(ceil_div(rows, kTileRows)) {}
  int64_t first(int64_t tile) const { return rows * tile / count; }
  int height(int64_t tile) const { return first(tile + 1) - first(tile); }
};

// Applies bias, activation, gate and residual to one row of one panel.
static INLINE void finish(const Linear& layer, int64_t panel, const float* sums, RowScale scale,
                          int activation, const float* residual, float* out) {
  const auto biased = [&](int i) {
    Vec y = load(sums + i);
    if (layer.form == kInt8) y = fma(y, splat(scale.step), splat(scale.offset));
    return layer.bias ? y + load(layer.bias + panel * kPanel + i) : y;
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

// A single pass is bound by memory and fetches just ahead of itself. Several passes share the
// fetching of the next panel, so that memory stays busy through all of them.
struct Fetching {
  int64_t distance;
  int lines_per_strip;

  Fetching(const Linear& layer, const Tiling& tiles, int64_t words) {
    const int64_t all_passes = tiles.count * passes(tiles.height(0));
    const int64_t lines = layer.panel_bytes() / 64 / (words / kStrip);
    distance = all_passes == 1 ? 4096 : layer.panel_bytes();
    // With only a few rows, the processor's own prefetcher does better left alone.
    lines_per_strip = tiles.rows <= 4 && all_passes == 1 ? 0 : 2 * ceil_div(lines / 2, all_passes);
  }
};

template <class Products>
static void linear_slab(Team& team, const Linear& layer, const float* x, int64_t rows,
                        int activation, const float* residual, float* out) {
  constexpr bool kOnFloats = std::is_same_v<Products, FloatProducts<Float32Weights>>;
  const int64_t words = layer.depth() / Products::kInputsPerWord;
  const Tiling tiles(rows);
  char* packed = team.shared.get<char>(rows * words * 4);
  RowScale scales[kSlabRows];
  team.for_rows(tiles.count, tiles.height(0) * layer.depth(), [&](int64_t tile) {
    const int64_t first = tiles.first(tile);
    for (int r = 0, height = tiles.height(tile); r < height; r++) {
      const PackedRow to{packed + (first * words + r * kStrip) * 4, height};
      scales[first + r] = Products::pack(layer, x + (first + r) * layer.inputs, to);
    }
  });

  const Fetching fetching(layer, tiles, words);
  team.run(layer.panel_count(), [&](int64_t p, Scratch& scratch) {
    alignas(64) float sums[kTileRows * kPanel];
    Tile tile{nullptr, words, layer.panel(p), nullptr, sums};
    if (kOnFloats) tile.panel = reinterpret_cast<const char*>(widen(layer, p, scratch));
    if (layer.form == kInt8) tile.scales = layer.panel_scales(p);
    Lookahead lookahead{layer.panel(p) + fetching.distance, fetching.lines_per_strip};
    const char* fetched = lookahead.next + layer.panel_bytes();
    for (int64_t index = 0; index < tiles.count; index++) {
      const int64_t first = tiles.first(index);
      const int height = tiles.height(index);
      tile.x = packed + first * words * 4;
      if (lookahead.next >= fetched) lookahead.lines_per_strip = 0;
      if (height == kTileRows && !lookahead.lines_per_strip) {  // Most tiles of a large batch.
        fetch_outputs(layer, p, out + first * layer.outputs);
        if (residual) fetch_outputs(layer, p, residual + first * layer.outputs);
        multiply<Products, kTileRows, false>(tile, lookahead);
      } else {
        with_constant<kTileRows>(
            height, [&](auto Rows) { multiply<Products, Rows(), true>(tile, lookahead); });
      }
      for (int r = 0; r < height; r++) {
        const int64_t offset = (first + r) * layer.outputs;
        finish(layer, p, sums + r * kPanel, scales[first + r], activation,
               residual ? residual + offset : nullptr, out + offset);
      }
    }
  });
}

static void linear(Team& team, const Linear& layer, const float* x, int64_t rows, int activation,
                   const float* residual, float* out) {
  const int64_t slab = rows ? round_up(ceil_div(rows, ceil_div(rows, kSlabRows)), kTileRows) : 0;
  with_products(layer, [&](auto products) {
    using Products = decltype(products);
    // Many tiles share one widening of a 16-bit panel; a few do better to widen as they read.
    const bool widened = Products::kInputsPerWord == 1 && rows > 3 * kTileRows;
    const auto run = widened ? linear_slab<FloatProducts<Float32Weights>> : linear_slab<Products>;
    for (int64_t first = 0; first < rows; first += slab) {
      const int64_t offset = first * layer.outputs;
      run(team, layer, x + first * layer.inputs, std::min(slab, rows - first), activation,
          residual ? residual + offset : nullptr, out + offset);
    }
  });
}
