// The linear layer. Each output is summed along the inputs in one order, so tiling, batch size and
// threads cannot change it.
#pragma once

#include "functions.h"
#include "tile.h"

constexpr int kSlabRows = 264;  // Taken past all the panels together, while they stay in cache.
// Words of a panel that all the tiles use before any goes on. They stay in the first-level cache,
// so reading them again does not compete with fetching the next from memory.
constexpr int64_t kSpan = 128;
static_assert(kSpan == kGroup, "a span of a kFloat8 panel has one scale for each output");
constexpr int kFewTiles = 4;

// Cuts the batch into tiles of nearly equal height.
struct Tiling {
  int64_t rows, count;

  explicit Tiling(int64_t rows, int tallest = kTileRows)
      : rows(rows), count(ceil_div(rows, tallest)) {}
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
    Vec y[] = {biased(i)};
    activate(y, activation);
    if (layer.gated) y[0] *= gated_value(biased(i + kPanel / 2), activation);
    if (residual) y[0] += load(residual + column, left);
    store(out + column, y[0], left);
  }
}

// The same for an even number of rows of a full panel with no gate or scale, several at once.
// `residual` and `out` are at the panel's first output.
__attribute__((noinline)) static void finish_tile(const float* sums, int rows, const float* bias,
                                                  int activation, const float* residual,
                                                  float* out, int64_t stride) {
  constexpr int kAtOnce = 4;
  for (unsigned first = 0; first < unsigned(rows * kPanelVecs); first += kAtOnce) {
    const auto column = [&](int v) { return (first + v) % kPanelVecs * kWidth; };
    const auto at = [&](int v) { return (first + v) / kPanelVecs * stride + column(v); };
    Vec y[kAtOnce];
    UNROLL for (int v = 0; v < kAtOnce; v++) {
      y[v] = load(sums + (first + v) * kWidth);
      if (bias) y[v] += load(bias + column(v));
    }
    activate(y, activation);
    UNROLL for (int v = 0; v < kAtOnce; v++) {
      store(out + at(v), residual ? y[v] + load(residual + at(v)) : y[v]);
    }
  }
}

// Lists the lines of one panel's outputs for some rows, and returns the list's end.
static INLINE const float** list_outputs(const Linear& layer, int64_t panel, const float* first_row,
                                         int rows, const float** list) {
  for (int r = 0; r < rows; r++) {
    const float* row = first_row + r * layer.outputs + panel * layer.outputs_per_panel();
    for (int i = 0; i < layer.outputs_per_panel(); i += kLanes) *list++ = row + i;
  }
  return list;
}

// A single pass is bound by memory and fetches just ahead of itself. Several passes share the
// fetching of the next span, so that memory stays busy through all of them.
struct Fetching {
  int64_t distance;
  int lines_per_strip;

  Fetching(const Tiling& tiles, int64_t span, int64_t bytes_per_word) {
    const int64_t all_passes = tiles.count * passes(tiles.height(0));
    const int64_t lines = kStrip * bytes_per_word / 64;
    distance = all_passes == 1 ? 4096 : span * bytes_per_word;
    // With only a few rows, the processor's own prefetcher does better left alone.
    lines_per_strip = tiles.rows <= 4 && all_passes == 1 ? 0 : 2 * ceil_div(lines / 2, all_passes);
  }
};

template <class Products>
static void linear_slab(Team& team, const Linear& layer, const float* x, int64_t rows,
                        int activation, const float* residual, float* out, int64_t span_words) {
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

  const int64_t bytes_per_word = layer.panel_bytes() / words;
  const Fetching fetching(tiles, span_words, bytes_per_word);
  team.run_share(layer.panel_count(), [&](int64_t p, Scratch& scratch) {
    alignas(64) float sums[kSlabRows * kPanel];
    const bool plain = !layer.gated && layer.form != kInt8 && (p + 1) * kPanel <= layer.outputs;
    for (int64_t word = 0; word < words; word += span_words) {
      const char* span = layer.panel(p) + word * bytes_per_word;
      const bool last = word + span_words >= words;
      Tile tile{nullptr, std::min(span_words, words - word), span, nullptr, nullptr, word > 0};
      if (layer.scales) {
        tile.scales = layer.panel_scales(p) + word * Products::kInputsPerWord / kGroup * kPanel;
      }
      if (kOnFloats) {
        tile.panel = (const char*)(layer.form == kFloat8
                                       ? widen_float8(span, tile.scales, tile.words, scratch)
                                       : widen(layer, span, tile.words, scratch));
      }
      Lookahead lookahead{span + fetching.distance, fetching.lines_per_strip};
      const int lines_per_strip = ceil_div((residual ? 2 : 1) * kTileRows * kPanel / kLanes,
                                           ceil_div(tile.words, kStrip));
      const char* fetched = lookahead.next + span_words * bytes_per_word;
      for (int64_t index = 0, first = 0, height; index < tiles.count; index++, first += height) {
        height = tiles.first(index + 1) - first;
        tile.x = packed + (first * words + word * height) * 4;
        tile.sums = sums + first * kPanel;
        if (lookahead.next >= fetched) lookahead.lines_per_strip = 0;
        const float *lines[2 * kTileRows * kPanel / kLanes], **end = lines;
        if (last && tiles.count > kFewTiles) {
          end = list_outputs(layer, p, out + first * layer.outputs, height, end);
          if (residual) end = list_outputs(layer, p, residual + first * layer.outputs, height, end);
        }
        tile.soon = {lines, end, lines_per_strip};
        if (height == kTileRows && lookahead.lines_per_strip <= 2) {  // Most of a large batch.
          multiply<Products, kTileRows, false>(tile, lookahead);
        } else {
          with_constant<kTileRows>(
              height, [&](auto Rows) { multiply<Products, Rows(), true>(tile, lookahead); });
        }
        const int paired = last && plain ? height & ~1 : 0;
        if (paired) {
          const int64_t offset = first * layer.outputs + p * kPanel;
          finish_tile(tile.sums, paired, layer.bias ? layer.bias + p * kPanel : nullptr, activation,
                      residual ? residual + offset : nullptr, out + offset, layer.outputs);
        }
        for (int r = paired; last && r < height; r++) {
          const int64_t offset = (first + r) * layer.outputs;
          finish(layer, p, tile.sums + r * kPanel, scales[first + r], activation,
                 residual ? residual + offset : nullptr, out + offset);
        }
      }
    }
  });
}

static void linear_by_panels(Team& team, const Linear& layer, const float* x, int64_t rows,
                             int activation, const float* residual, float* out, int64_t span_words) {
  const int64_t slab = rows ? round_up(ceil_div(rows, ceil_div(rows, kSlabRows)), kTileRows) : 0;
  with_products(layer, [&](auto products) {
    using Products = decltype(products);
    // Many tiles share one widening of a 16-bit panel; a few do better to widen as they read.
    const bool widened = layer.form == kFloat8 ||
                         (Products::kInputsPerWord == 1 && rows > kFewTiles * kTileRows);
    const auto run = widened ? linear_slab<FloatProducts<Float32Weights>> : linear_slab<Products>;
    for (int64_t first = 0; first < rows; first += slab) {
      const int64_t offset = first * layer.outputs;
      run(team, layer, x + first * layer.inputs, std::min(slab, rows - first), activation,
          residual ? residual + offset : nullptr, out + offset, span_words);
    }
  });
}

// With many rows and a layer that stays in the shared cache, threads divide the rows rather than
// the panels, so that a row's values stay in one core's own cache.
static void linear(Team& team, const Linear& layer, const float* x, int64_t rows, int activation,
                   const float* residual, float* out) {
  constexpr int64_t kLeastRows = 48, kOwnInputs = 1 << 17, kSharedBytes = 8 << 20;
  constexpr int64_t kNearSpan = 3 * kSpan;  // Nothing is fetched from memory, so longer ones pay.
  const bool many = rows > std::max<int64_t>(kSlabRows, kLeastRows * team.size());
  if (!many || team.share.parts > 1 || layer.panel_count() * layer.panel_bytes() > kSharedBytes) {
    return linear_by_panels(team, layer, x, rows, activation, residual, out, kSpan);
  }
  const int64_t tiles = ceil_div(rows, kTileRows);
  const int64_t tallest = std::clamp<int64_t>(kOwnInputs / layer.depth(), kLeastRows, kSlabRows);
  const int64_t runs = round_up(ceil_div(tiles, tallest / kTileRows), team.size());
  team.run(runs, [&](int64_t n, Scratch&) {
    static thread_local Team alone(1);
    const int64_t first = tiles * n / runs * kTileRows, offset = first * layer.outputs;
    const int64_t end = std::min(tiles * (n + 1) / runs * kTileRows, rows);
    linear_by_panels(alone, layer, x + first * layer.inputs, end - first, activation,
                     residual ? residual + offset : nullptr, out + offset,
                     layer.form < kInt8 ? kNearSpan : kSpan);
  });
}
