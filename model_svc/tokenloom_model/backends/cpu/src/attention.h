// Attention over a paged cache, for a flat batch of prompt chunks and single tokens.
//
// A score is one chain along the head; the softmax denominator puts position p in lane p % 16; an
// output is one chain along the positions. A masked position adds an exact zero to the last two,
// so a query's result does not depend on the queries that it shares a tile with.
#pragma once

#include "functions.h"
#include "team.h"

constexpr int kBlock = kLanes;  // Tokens per cache block.
constexpr int kTileQueries = 6;
constexpr int kMaxGroups = 4;

// One layer. Per block and key-value head: keys [padded_dim][kBlock], values [kBlock][padded_dim].
struct Attention {
  void* cache;
  int64_t block_stride;
  int64_t group, groups;  // A block table has an entry for each group, for each kBlock positions.
  int64_t heads, kv_heads, head_dim;
  int64_t window;  // How many positions a query sees, itself included; 0 for all.
  double scale;
  int64_t halves;  // Whether the cache holds Half rather than float.
  int64_t borrows;     // Whether the keys and values are another layer's, which has written them.
  const float* sinks;  // [heads]: a score that takes a share of the softmax; may be null.
  int64_t causal;      // If not, each query sees as far as its sequence's last.

  int64_t padded_dim() const { return round_up(head_dim, kLanes); }
  int64_t qkv_width() const { return (heads + (borrows ? 0 : 2 * kv_heads)) * head_dim; }
  int64_t block(const int32_t* table, int64_t index) const { return table[index * groups + group]; }
  int64_t first_visible(int64_t position) const {
    return window ? std::max<int64_t>(0, position + 1 - window) : 0;
  }
};

enum class Half : int16_t {};

static INLINE Vec load(const Half* from) { return load_halves(reinterpret_cast<const char*>(from)); }

// A layer whose cache holds numbers of type T.
template <class T>
struct Cached : Attention {
  static constexpr int kPerLine = 64 / sizeof(T);

  T* keys(int64_t block, int64_t head) const {
    return static_cast<T*>(cache) + block * block_stride + head * 2 * kBlock * padded_dim();
  }
  T* values(int64_t block, int64_t head) const { return keys(block, head) + kBlock * padded_dim(); }
};

template <class F>
static INLINE void with_cache(const Attention& layer, F f) {
  if (layer.halves) f(Cached<Half>{layer});
  else f(Cached<float>{layer});
}

struct Batch {
  const int32_t* positions;  // [tokens]
  const int32_t* starts;     // [sequences + 1], each sequence's first token.
  const int32_t* blocks;     // [sequences][table_width]
  int64_t sequences, table_width;
};

// Queries of one sequence that read the same key-value head, in order of position.
struct QueryTile {
  const float* query[kTileQueries];
  float* out[kTileQueries];
  int32_t position[kTileQueries];
  const float* sink[kTileQueries];
  const int32_t* blocks;
  int64_t kv_head;
  int64_t begin, end;  // The positions that any of them sees.
  float* scores;       // [queries][stride], from the start of begin's block.
  int64_t stride;

  int64_t origin() const { return begin / kBlock * kBlock; }
};

// How many groups of 16 lanes fit in registers for each of Q queries.
constexpr int lane_groups(int queries) {
  const int fit = kAccumulators / (queries * kParts);
  return fit >= kMaxGroups ? kMaxGroups : fit >= 2 ? 2 : 1;
}

template <int Q, class T>
static void score(const Cached<T>& layer, const QueryTile& tile) {
  constexpr int Blocks = lane_groups(Q), Vecs = Blocks * kParts;
  const int64_t last = (tile.end - 1) / kBlock, to_values = kBlock * layer.padded_dim();
  for (int64_t block = tile.begin / kBlock; block <= last; block += Blocks) {
    const T* keys[Blocks];
    UNROLL for (int b = 0; b < Blocks; b++) {
      keys[b] = layer.keys(layer.block(tile.blocks, std::min(block + b, last)), tile.kv_head);
    }
    Vec acc[Q][Vecs] = {};
    _Pragma("GCC unroll 4") for (int64_t d = 0; d < layer.head_dim; d++) {
      Vec key[Vecs];
      UNROLL for (int v = 0; v < Vecs; v++) {
        key[v] = load(keys[v / kParts] + d * kBlock + v % kParts * kWidth);
      }
      // Few queries mean a decoding row, whose values are still in main memory.
      if constexpr (Q < kTileQueries) {
        UNROLL for (int b = 0; b < Blocks; b++) prefetch(keys[b] + to_values + d * kBlock);
      }
      UNROLL for (int q = 0; q < Q; q++) {
        const Vec query = splat(tile.query[q][d]);
        UNROLL for (int v = 0; v < Vecs; v++) acc[q][v] = add_product(query, key[v], acc[q][v]);
      }
    }
    UNROLL for (int q = 0; q < Q; q++) {
      float* scores = tile.scores + q * tile.stride + block * kBlock - tile.origin();
      UNROLL for (int v = 0; v < Vecs; v++) {
        store(scores + v * kWidth, acc[q][v] * float(layer.scale));
      }
    }
  }
}

// Replaces scores by weights, zero outside [first, last], and returns their sum. It may write
// as far as a whole group of blocks past `count`.
static float weigh(float* scores, int64_t count, int32_t first, int32_t last,
                   const float* sink = nullptr) {
  constexpr int kAtOnce = 4;
  std::fill(scores, scores + first, -kInfinity);
  count = round_up(count, kAtOnce * kWidth);
  for (int32_t i = (last + 1) / kWidth * kWidth; i < count; i += kWidth) {
    store(scores + i, iota(i) > last ? splat(-kInfinity) : load(scores + i));
  }
  Vec best = splat(-kInfinity);
  for (const float* at = scores; at < scores + count; at += kAtOnce * kWidth) {
    const Vec early = max(load(at), load(at + kWidth));
    best = max(best, max(early, max(load(at + 2 * kWidth), load(at + 3 * kWidth))));
  }
  const float peak = sink ? std::max(largest(best), *sink) : largest(best);
  Lanes total;
  for (float* at = scores; at < scores + count; at += kAtOnce * kWidth) {
    Vec weights[kAtOnce];
    UNROLL for (int v = 0; v < kAtOnce; v++) weights[v] = load(at + v * kWidth) - peak;
    exp_each(weights);
    UNROLL for (int v = 0; v < kAtOnce; v++) {
      store(at + v * kWidth, weights[v]);
      total.part[v % kParts] += weights[v];
    }
  }
  return sink ? total.sum() + exp(splat(*sink - peak))[0] : total.sum();
}

// Writes Groups * 16 dimensions of each output, from dimension d on. The sums can be taken over
// several spans of positions: without totals they are left in the output, for the next to resume.
template <int Q, int Groups, class T>
static void mix_group(const Cached<T>& layer, const QueryTile& tile, bool resume,
                      const float* totals, int64_t d) {
  constexpr int Vecs = Groups * kParts;
  const int64_t dim = layer.padded_dim();
  Vec acc[Q][Vecs] = {};
  if (resume) {
    UNROLL for (int q = 0; q < Q; q++) {
      UNROLL for (int v = 0; v < Vecs; v++) {
        acc[q][v] = load(tile.out[q] + d + v * kWidth, layer.head_dim - d - v * kWidth);
      }
    }
  }
  const auto add = [&](const T* row, const float* weights) __attribute__((always_inline)) {
    Vec value[Vecs];
    UNROLL for (int v = 0; v < Vecs; v++) value[v] = load(row + v * kWidth);
    // The next head's keys follow, and are this thread's next task.
    if constexpr (Q < kTileQueries) {
      UNROLL for (int i = 0; i < Groups * kLanes; i += layer.kPerLine) prefetch(row + kBlock * dim + i);
    }
    UNROLL for (int q = 0; q < Q; q++) {
      const Vec weight = splat(weights[q * tile.stride]);
      UNROLL for (int v = 0; v < Vecs; v++) acc[q][v] = add_product(weight, value[v], acc[q][v]);
    }
  };
  const float* weights = tile.scores;
  for (int64_t start = tile.origin(); start < tile.end; start += kBlock, weights += kBlock) {
    const T* rows = layer.values(layer.block(tile.blocks, start / kBlock), tile.kv_head) + d;
    const int64_t from = std::max(tile.begin, start) - start, to = tile.end - start;
    if (Q == kTileQueries && from == 0 && to >= kBlock) {
      _Pragma("GCC unroll 2") for (int i = 0; i < kBlock; i++) add(rows + i * dim, weights + i);
    } else {
      for (int64_t i = from; i < to && i < kBlock; i++) add(rows + i * dim, weights + i);
    }
  }
  UNROLL for (int q = 0; q < Q; q++) {
    UNROLL for (int v = 0; v < Vecs; v++) {
      const int64_t i = d + v * kWidth;
      store(tile.out[q] + i, totals ? acc[q][v] / totals[q] : acc[q][v], layer.head_dim - i);
    }
  }
}

template <int Q, class T>
static void mix(const Cached<T>& layer, const QueryTile& tile, bool resume, const float* totals) {
  constexpr int Wide = lane_groups(Q);
  int64_t d = 0;
  for (; d + Wide * kLanes <= layer.padded_dim(); d += Wide * kLanes) {
    mix_group<Q, Wide>(layer, tile, resume, totals, d);
  }
  if (Wide > 2 && d + 2 * kLanes <= layer.padded_dim()) {
    mix_group<Q, std::min(Wide, 2)>(layer, tile, resume, totals, d);
    d += 2 * kLanes;
  }
  for (; d < layer.padded_dim(); d += kLanes) mix_group<Q, 1>(layer, tile, resume, totals, d);
}

template <int Q, class T>
static void attend(const Cached<T>& layer, QueryTile& tile, Scratch& scratch) {
  tile.begin = layer.first_visible(tile.position[0]);
  tile.end = tile.position[Q - 1] + 1;
  const int64_t origin = tile.origin(), count = round_up(tile.end, kBlock) - origin;
  tile.stride = count + kMaxGroups * kBlock;  // score() writes whole groups of blocks.
  tile.scores = scratch.get<float>(Q * tile.stride);
  score<Q>(layer, tile);
  float totals[Q];
  for (int q = 0; q < Q; q++) {
    totals[q] = weigh(tile.scores + q * tile.stride, count,
                      layer.first_visible(tile.position[q]) - origin, tile.position[q] - origin,
                      tile.sink[q]);
  }
  mix<Q>(layer, tile, false, totals);
}

// The index of the run that holds `item`, given each run's first item.
static int64_t run_of(const int32_t* firsts, int64_t runs, int64_t item) {
  return std::upper_bound(firsts, firsts + runs, item) - firsts - 1;
}

// Writes numbers `Step` apart.
template <int Step>
static INLINE void put(float* to, const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i++) to[i * Step] = from[i];
}

template <int Step>
static INLINE void put(Half* to, const float* from, int64_t count) {
  for (int64_t first = 0; first < count; first += kWidth) {  // The cache has room for padding.
    const Shorts halves = round_to_halves(load(from + first, count - first));
    UNROLL for (int i = 0; i < kWidth; i++) to[(first + i) * Step] = Half(halves[i]);
  }
}

// Writes one token's key and value for one head.
template <class T>
static INLINE void put_token(const Cached<T>& layer, int64_t block, int64_t head, int64_t slot,
                             const float* key, const float* value) {
  put<kBlock>(layer.keys(block, head) + slot, key, layer.head_dim);
  put<1>(layer.values(block, head) + slot * layer.padded_dim(), value, layer.head_dim);
}

// Each token's keys and then its values, [2][kv_heads][head_dim], lie `stride` floats apart.
template <class T>
static void write_cache(Team& team, const Cached<T>& layer, const Batch& batch, const float* kv,
                        int64_t stride) {
  const int64_t dim = layer.head_dim, tokens = batch.starts[batch.sequences];
  team.for_rows(tokens, layer.kv_heads * dim * kBlock, [&](int64_t token) {
    const int64_t sequence = run_of(batch.starts, batch.sequences, token);
    const int64_t position = batch.positions[token], slot = position % kBlock;
    const int64_t block = layer.block(batch.blocks + sequence * batch.table_width, position / kBlock);
    for (int64_t head = 0; head < layer.kv_heads; head++) {
      const float* key = kv + token * stride + head * dim;
      T* keys = layer.keys(block, head);
      // A decoding row's block is in main memory, and stores alone would miss one at a time.
      if (batch.starts[sequence] == token) {
        for (int64_t i = 0; i < dim * kBlock; i += layer.kPerLine) prefetch(keys + i);
      }
      put_token(layer, block, head, slot, key, key + layer.kv_heads * dim);
    }
  });
}

// Puts `count` of sequence s's queries of one key-value head, from its `first` on, into tiles.
// Queries are [tokens][stride] and out is [tokens][heads][head_dim]. A tile has its positions only
// if the batch has them.
static INLINE void fill_tiles(const Attention& layer, const Batch& batch, const float* queries,
                              int64_t stride, float* out, int64_t s, int64_t kv_head, int64_t first,
                              int count, QueryTile* tiles) {
  const int64_t group = layer.heads / layer.kv_heads;
  int64_t token = batch.starts[s] + first / group, member = first % group;
  for (int i = 0; i < count; i++) {
    QueryTile& tile = tiles[i / kTileQueries];
    tile.blocks = batch.blocks + s * batch.table_width;
    tile.kv_head = kv_head;
    const int64_t head = kv_head * group + member, q = i % kTileQueries;
    tile.query[q] = queries + token * stride + head * layer.head_dim;
    tile.out[q] = out + (token * layer.heads + head) * layer.head_dim;
    if (layer.sinks) tile.sink[q] = layer.sinks + head;
    const int64_t last_seen = layer.causal ? token : batch.starts[s + 1] - 1;
    if (batch.positions) tile.position[q] = batch.positions[last_seen];
    if (++member == group) member = 0, token++;
  }
}

// Cuts each sequence's queries of one key-value head into runs of up to `Tiles` tiles, and calls
// task(tiles, queries, scratch) with each.
template <int Tiles, class Task>
static void for_tiles(Team& team, const Attention& layer, const Batch& batch, const float* queries,
                      int64_t stride, float* out, Task task) {
  constexpr int64_t kRun = Tiles * kTileQueries;
  const int64_t group = layer.heads / layer.kv_heads;
  const auto asked = [&](int64_t s) { return (batch.starts[s + 1] - batch.starts[s]) * group; };
  int32_t* first_task = team.shared.get<int32_t>(batch.sequences + 1);
  first_task[0] = 0;
  for (int64_t s = 0; s < batch.sequences; s++) {
    first_task[s + 1] = first_task[s] + layer.kv_heads * ceil_div(asked(s), kRun);
  }

  team.run(first_task[batch.sequences], [&](int64_t number, Scratch& scratch) {
    const int64_t s = run_of(first_task, batch.sequences, number);
    const int64_t runs = ceil_div(asked(s), kRun), index = number - first_task[s];
    const int64_t first = index % runs * kRun;
    const int count = std::min(kRun, asked(s) - first);
    QueryTile tiles[Tiles] = {};
    fill_tiles(layer, batch, queries, stride, out, s, index / runs, first, count, tiles);
    task(tiles, count, scratch);
  });
}
