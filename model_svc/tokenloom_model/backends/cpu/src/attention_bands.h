// Attention for whole batches, causal or with no mask. Its sums are those of attention.h.
//
// The keys and values of a long prompt or of an encoder outgrow a core's caches, so a task takes a
// band of several tiles past each span of blocks while that span is near.
#pragma once

#include <numeric>

#include "attention.h"

constexpr int kBandTiles = 8;
constexpr int64_t kSpanTokens = 4 * kMaxGroups * kBlock;

// A query sees as far as its position. meanwhile(q) is called as each query's softmax is taken,
// when nothing else waits on memory.
template <class T, class Meanwhile = void (*)(int)>
static void attend_band(const Cached<T>& layer, QueryTile* tiles, int queries, Scratch& scratch,
                        Meanwhile meanwhile = [](int) {}) {
  const int count = ceil_div(queries, kTileQueries);
  const auto position = [&](int q) { return tiles[q / kTileQueries].position[q % kTileQueries]; };
  const int64_t origin = layer.first_visible(position(0)) / kBlock * kBlock;
  const int64_t length = position(queries - 1) + 1;
  // score() writes whole groups of blocks. An odd number of cache lines puts the queries' scores
  // in different sets.
  const int64_t stride = round_up(length - origin, 2 * kLanes) + (kMaxGroups + 1) * kBlock;
  float* scores = scratch.get<float>(queries * stride);
  // Calls visit(tile, Q, first query, whether it is the tile's first span, and whether its last)
  // for each span and each tile that sees some of it.
  const auto sweep = [&](auto visit) {
    for (int64_t begin = origin; begin < length; begin += kSpanTokens) {
      for (int t = 0; t < count; t++) {
        QueryTile& tile = tiles[t];
        const int first = t * kTileQueries, size = std::min(kTileQueries, queries - first);
        const int64_t from = layer.first_visible(tile.position[0]), to = tile.position[size - 1] + 1;
        tile.begin = std::max(begin, from);
        tile.end = std::min(begin + kSpanTokens, to);
        if (tile.begin >= tile.end) continue;
        tile.scores = scores + first * stride + tile.origin() - origin;
        tile.stride = stride;
        with_constant<kTileQueries>(
            size, [&](auto Q) { visit(tile, Q, first, tile.begin == from, tile.end == to); });
      }
    }
  };

  sweep([&](const QueryTile& tile, auto Q, int, bool, bool) { score<Q()>(layer, tile); });
  float totals[kBandTiles * kTileQueries];
  for (int q = 0; q < queries; q++) {
    const int last = std::min(queries, (q / kTileQueries + 1) * kTileQueries) - 1;  // Of its tile.
    meanwhile(q);
    totals[q] = weigh(scores + q * stride, position(last) + 1 - origin,
                      layer.first_visible(position(q)) - origin, position(q) - origin,
                      tiles[q / kTileQueries].sink[q % kTileQueries]);
  }
  sweep([&](const QueryTile& tile, auto Q, int first, bool begins, bool ends) {
    mix<Q()>(layer, tile, !begins, ends ? totals + first : nullptr);
  });
}

// With no mask a batch holds its sequences whole, and nothing need outlast the call. So a task lays
// one head's keys and values out in memory of its own, which is near, and leaves the cache alone.
template <class T>
static void encoder_attention(Team& team, const Cached<T>& layer, const Batch& batch,
                              const float* qkv, float* out) {
  constexpr int64_t kBand = kBandTiles * kTileQueries;
  const int64_t dim = layer.head_dim, stride = layer.qkv_width();
  const int64_t group = layer.heads / layer.kv_heads, heads = batch.sequences * layer.kv_heads;
  const int64_t parts = heads ? ceil_div(2 * team.size(), heads) : 0;  // So that each has work.
  team.run(heads * parts, [&](int64_t n, Scratch& scratch) {
    const int64_t s = n / parts / layer.kv_heads, head = n / parts % layer.kv_heads;
    const int64_t length = batch.starts[s + 1] - batch.starts[s], blocks = ceil_div(length, kBlock);
    const int64_t bands = ceil_div(length * group, kBand);
    const int64_t begin = bands * (n % parts) / parts, end = bands * (n % parts + 1) / parts;
    if (begin == end) return;

    static thread_local Scratch own;
    Cached<T> near = layer;
    near.block_stride = 2 * kBlock * layer.padded_dim(), near.group = 0, near.groups = 1;
    int32_t* table;
    T* memory;
    own.divide([&](auto array) { array(table, blocks), array(memory, blocks * near.block_stride); });
    near.cache = memory;
    std::iota(table, table + blocks, 0);
    const float* keys = qkv + batch.starts[s] * stride + (layer.heads + head) * dim;
    const int64_t to_values = layer.kv_heads * dim;
    for (int64_t t = 0; t < length; t++) {
      put_token(near, t / kBlock, 0, t % kBlock, keys + t * stride, keys + t * stride + to_values);
    }

    for (int64_t first = begin * kBand; first < end * kBand; first += kBand) {
      const int count = std::min(kBand, length * group - first);
      QueryTile tiles[kBandTiles] = {};
      fill_tiles(layer, batch, qkv, stride, out, s, head, first, count, tiles);
      for (QueryTile& tile : tiles) tile.blocks = table, tile.kv_head = 0;
      attend_band(near, tiles, count, scratch, [&](int q) {  // The next head is the next task.
        const QueryTile& tile = tiles[q / kTileQueries];
        const float* query = tile.query[q % kTileQueries];
        for (int64_t i = dim; i < 2 * dim; i += kLanes) {
          prefetch(query + i), prefetch(tile.out[q % kTileQueries] + i);
          prefetch(query + layer.heads * dim + i), prefetch(query + layer.heads * dim + to_values + i);
        }
      });
    }
  });
}

// qkv is [tokens][heads + 2 * kv_heads][head_dim], or only the queries if the layer borrows.
template <class T>
static void attention(Team& team, const Cached<T>& layer, const Batch& batch, const float* qkv,
                      float* out) {
  if (!layer.causal) return encoder_attention(team, layer, batch, qkv, out);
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
