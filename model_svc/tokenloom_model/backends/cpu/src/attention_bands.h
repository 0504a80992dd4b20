// Attention for whole batches, causal or with no mask. Its sums are those of attention.h.
//
// The keys and values of a long prompt or of an encoder outgrow a core's caches, so a task takes a
// band of several tiles past each span of blocks while that span is near.
#pragma once

#include "attention.h"

constexpr int kBandTiles = 8;
constexpr int64_t kSpanTokens = 4 * kMaxGroups * kBlock;

// Fetches one of `parts` equal parts of the keys, or values, of the span that starts at `begin`.
template <class T>
static void fetch_span(const Cached<T>& layer, const QueryTile& tile, bool values, int64_t begin,
                       int64_t length, int part, int parts) {
  const int64_t lines = layer.padded_dim() * kBlock / layer.kPerLine;  // Per block.
  for (int64_t at = begin; at < std::min(begin + kSpanTokens, length); at += kBlock) {
    const int64_t block = layer.block(tile.blocks, at / kBlock), head = tile.kv_head;
    const T* from = values ? layer.values(block, head) : layer.keys(block, head);
    for (int64_t line = part; line < lines; line += parts) prefetch(from + line * layer.kPerLine);
  }
}

// A query sees as far as its position.
template <class T>
static void attend_band(const Cached<T>& layer, QueryTile* tiles, int queries, Scratch& scratch) {
  const int count = ceil_div(queries, kTileQueries);
  const auto position = [&](int q) { return tiles[q / kTileQueries].position[q % kTileQueries]; };
  const int64_t origin = layer.first_visible(position(0)) / kBlock * kBlock;
  const int64_t length = position(queries - 1) + 1;
  // score() writes whole groups of blocks. An odd number of cache lines puts the queries' scores
  // in different sets.
  const int64_t stride = round_up(length - origin, 2 * kLanes) + (kMaxGroups + 1) * kBlock;
  float* scores = scratch.get<float>(queries * stride);
  // Calls visit(tile, Q, first query, whether it is the tile's first span, and whether its last)
  // for each span and each tile that sees some of it, fetching the next span meanwhile.
  const auto sweep = [&](bool values, auto visit) {
    for (int64_t begin = origin; begin < length; begin += kSpanTokens) {
      for (int t = 0; t < count; t++) {
        QueryTile& tile = tiles[t];
        const int first = t * kTileQueries, size = std::min(kTileQueries, queries - first);
        const int64_t from = layer.first_visible(tile.position[0]), to = tile.position[size - 1] + 1;
        tile.begin = std::max(begin, from);
        tile.end = std::min(begin + kSpanTokens, to);
        fetch_span(layer, tile, values, begin + kSpanTokens, length, t, count);
        if (tile.begin >= tile.end) continue;
        tile.scores = scores + first * stride + tile.origin() - origin;
        tile.stride = stride;
        with_constant<kTileQueries>(
            size, [&](auto Q) { visit(tile, Q, first, tile.begin == from, tile.end == to); });
      }
    }
  };

  sweep(false, [&](const QueryTile& tile, auto Q, int, bool, bool) { score<Q()>(layer, tile); });
  float totals[kBandTiles * kTileQueries];
  for (int q = 0; q < queries; q++) {
    const int last = std::min(queries, (q / kTileQueries + 1) * kTileQueries) - 1;  // Of its tile.
    totals[q] = weigh(scores + q * stride, position(last) + 1 - origin,
                      layer.first_visible(position(q)) - origin, position(q) - origin,
                      tiles[q / kTileQueries].sink[q % kTileQueries]);
  }
  sweep(true, [&](const QueryTile& tile, auto Q, int first, bool begins, bool ends) {
    mix<Q()>(layer, tile, !begins, ends ? totals + first : nullptr);
  });
}

// qkv is [tokens][heads + 2 * kv_heads][head_dim], or only the queries if the layer borrows.
template <class T>
static void attention(Team& team, const Cached<T>& layer, const Batch& batch, const float* qkv,
                      float* out) {
  if (!layer.borrows) {
    write_cache(team, layer, batch, qkv + layer.heads * layer.head_dim, layer.qkv_width());
  }
  for_tiles<kBandTiles>(team, layer, batch, qkv, layer.qkv_width(), out,
                        [&](QueryTile* tiles, int count, Scratch& scratch) {
    if (count > kTileQueries) return attend_band(layer, tiles, count, scratch);
    with_constant<kTileQueries>(count, [&](auto Q) { attend<Q()>(layer, *tiles, scratch); });
  });
}

// Every query sees the first `length` positions of its sequence's blocks.
template <class T>
static void full_attention(Team& team, const Cached<T>& layer, const Batch& batch, int64_t length,
                           const float* queries, float* out) {
  for_tiles<kBandTiles>(team, layer, batch, queries, layer.heads * layer.head_dim, out,
                        [&](QueryTile* tiles, int count, Scratch& scratch) {
    for (int q = 0; q < count; q++) tiles[q / kTileQueries].position[q % kTileQueries] = length - 1;
    attend_band(layer, tiles, count, scratch);
  });
}
