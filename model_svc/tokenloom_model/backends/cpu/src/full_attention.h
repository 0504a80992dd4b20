// Attention with no mask, over keys that are already cached. Its sums are those of attention.h.
//
// An encoder's keys and values outgrow a core's caches, so a task takes a band of several tiles
// past each span of blocks while that span is near.
#pragma once

#include "attention.h"

constexpr int kBandTiles = 8;
constexpr int64_t kSpanTokens = 4 * kMaxGroups * kBlock;

// Fetches one of `parts` equal parts of the keys, or values, of the span that starts at `begin`.
static void fetch_span(const Attention& layer, const QueryTile& tile, bool values, int64_t begin,
                       int64_t length, int part, int parts) {
  const int64_t lines = layer.padded_dim();  // Per block.
  for (int64_t at = begin; at < std::min(begin + kSpanTokens, length); at += kBlock) {
    const int64_t block = layer.block(tile.blocks, at / kBlock), head = tile.kv_head;
    const float* from = values ? layer.values(block, head) : layer.keys(block, head);
    for (int64_t line = part; line < lines; line += parts) prefetch(from + line * kLanes);
  }
}

static void attend_band(const Attention& layer, QueryTile* tiles, int queries, int64_t length,
                        Scratch& scratch) {
  const int count = ceil_div(queries, kTileQueries);
  // An odd number of cache lines, so that the queries' scores fall in different sets.
  const int64_t stride = round_up(length, kSpanTokens) + kLanes;
  float* scores = scratch.get<float>(queries * stride);
  // Calls visit(tile, Q, first query) for each span and tile, fetching the next span meanwhile.
  const auto sweep = [&](bool values, auto visit) {
    for (int64_t begin = 0; begin < length; begin += kSpanTokens) {
      for (int t = 0; t < count; t++) {
        QueryTile& tile = tiles[t];
        const int first = t * kTileQueries;
        tile.begin = begin;
        tile.end = std::min(begin + kSpanTokens, length);
        tile.scores = scores + first * stride + begin;
        tile.stride = stride;
        fetch_span(layer, tile, values, begin + kSpanTokens, length, t, count);
        with_constant<kTileQueries>(queries - first, [&](auto Q) { visit(tile, Q, first); });
      }
    }
  };

  sweep(false, [&](const QueryTile& tile, auto Q, int) { score<Q()>(layer, tile); });
  float totals[kBandTiles * kTileQueries];
  for (int q = 0; q < queries; q++) {
    totals[q] = weigh(scores + q * stride, round_up(length, kBlock), 0, length - 1);
  }
  sweep(true, [&](const QueryTile& tile, auto Q, int first) {
    mix<Q()>(layer, tile, tile.begin > 0, tile.end == length ? totals + first : nullptr);
  });
}

// Every query sees the first `length` positions of its sequence's blocks.
static void full_attention(Team& team, const Attention& layer, const Batch& batch, int64_t length,
                           const float* queries, float* out) {
  for_tiles<kBandTiles>(team, layer, batch, queries, layer.heads * layer.head_dim, out,
                        [&](QueryTile* tiles, int count, Scratch& scratch) {
    attend_band(layer, tiles, count, length, scratch);
  });
}
