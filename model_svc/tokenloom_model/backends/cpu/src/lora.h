// Low-rank adapters: y += (scale * x A^T) B^T, with each row's own A and B. Every sum is one chain
// of fused multiply-adds, so a row's result does not depend on the rows beside it.
#pragma once

#include "functions.h"
#include "panels.h"

constexpr int kLoraRows = 8, kLoraLookahead = 4096;

// One adapter's change to one projection.
struct Lora {
  // A as [inputs][rank], and then B as [outputs / kLanes][rank][kLanes]. Null: it has none.
  const char* weights;
  Form form;                     // kFloat32, kFloat16 or kBfloat16, with no panels.
  int64_t rank, first, outputs;  // `first` is where the projection's outputs begin in the layer.
  double scale;
};

struct Loras {
  const Lora* each;  // [adapters][projections]
  int64_t projections, inputs;
};

// How a layer's sums lie before its activation.
enum Sums { kUngated, kGatedHalves, kGatedPanels };

// Where a gated layer's gate lies. Its value is half a panel or half a row further on.
static INLINE int64_t column_of(int64_t output, int64_t sums) {
  return sums == kGatedPanels ? output + (output & -(kPanel / 2)) : output;
}

template <Form kForm>
static INLINE Vec load_weights(const char* from) {
  if (kForm == kFloat32) return read<Vec>(from);
  if (kForm == kFloat16) return load_halves(from);
  return (Vec)((Words)__builtin_convertvector(read<Shorts>(from), Ints) << 16);
}

// The last register of a row of A runs into what follows it. Those lanes are never used.
template <Form kForm, int Rows>
static void add_lora(const Lora& lora, int64_t inputs, const float* const* x, float* const* y,
                     int64_t sums, Scratch& scratch) {
  constexpr int64_t kBytes = kForm == kFloat32 ? 4 : 2;
  const int64_t rank = lora.rank, outputs = lora.outputs;
  const char *down = lora.weights, *up = down + inputs * rank * kBytes;
  const auto fetching = [](const char* at) {
    prefetch(at + kLoraLookahead);
    return load_weights<kForm>(at);
  };
  float* low = scratch.get<float>(round_up(rank, kWidth) * Rows);  // [rank][Rows]
  for (int64_t j = 0; j < rank; j += kWidth) {
    Vec total[Rows] = {};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < inputs; k++) {
      const Vec weights = fetching(down + (k * rank + j) * kBytes);
      UNROLL for (int r = 0; r < Rows; r++) total[r] = fma(splat(x[r][k]), weights, total[r]);
    }
    UNROLL for (int r = 0; r < Rows; r++) {
      const Vec scaled = total[r] * float(lora.scale);
      for (int i = 0; i < kWidth; i++) low[(j + i) * Rows + r] = scaled[i];
    }
  }
  const int64_t first = sums == kGatedPanels && lora.first ? kPanel / 2 : lora.first;
  for (int64_t o = 0; o < outputs; o += kWidth) {
    Vec total[Rows] = {};
    const char* panel = up + ((o & -kLanes) * rank + (o & (kLanes - 1))) * kBytes;
    _Pragma("GCC unroll 8") for (int64_t j = 0; j < rank; j++) {
      const Vec weights = fetching(panel + j * kLanes * kBytes);
      UNROLL for (int r = 0; r < Rows; r++) total[r] = fma(splat(low[j * Rows + r]), weights, total[r]);
    }
    UNROLL for (int r = 0; r < Rows; r++) {
      float* at = y[r] + first + column_of(o, sums);
      store(at, load(at, outputs - o) + total[r], outputs - o);
    }
  }
}

// `adapters` has each row's, counted from 1. A row with 0 is left as it is.
static void add_loras(Team& team, const Loras& loras, const float* x, int64_t rows,
                      const int32_t* adapters, int64_t sums, int64_t columns, float* y) {
  int32_t *order, *starts;
  team.shared.divide([&](auto take) { take(order, rows), take(starts, rows + 1); });
  int64_t count = 0, tiles = 0;
  for (int64_t r = 0; r < rows; r++) {
    if (adapters[r]) order[count++] = r;
  }
  std::sort(order, order + count, [&](int32_t a, int32_t b) {
    return adapters[a] != adapters[b] ? adapters[a] < adapters[b] : a < b;
  });
  const auto leads = [&](int64_t i) { return !i || adapters[order[i]] != adapters[order[i - 1]]; };
  for (int64_t i = 0; i < count; i++) {
    if (leads(i) || i - starts[tiles - 1] == kLoraRows) starts[tiles++] = i;
  }
  starts[tiles] = count;

  team.run(tiles * loras.projections, [&](int64_t task, Scratch& scratch) {
    const int64_t tile = task / loras.projections, first = starts[tile];
    const int64_t adapter = adapters[order[first]] - 1, height = starts[tile + 1] - first;
    const Lora& lora = loras.each[adapter * loras.projections + task % loras.projections];
    if (!lora.weights) return;
    const float* from[kLoraRows];
    float* to[kLoraRows];
    for (int r = 0; r < height; r++) {
      from[r] = x + order[first + r] * loras.inputs, to[r] = y + order[first + r] * columns;
    }
    with_constant<kLoraRows>(height, [&](auto Rows) {
      const auto add = lora.form == kFloat32   ? add_lora<kFloat32, Rows()>
                       : lora.form == kFloat16 ? add_lora<kFloat16, Rows()>
                                               : add_lora<kBfloat16, Rows()>;
      add(lora, loras.inputs, from, to, sums, scratch);
    });
  });
}

// What a linear layer does after its bias, for one row.
static void activate_sums(const float* y, int64_t sums, int64_t outputs, int activation, float* out) {
  const int64_t to_value = sums == kGatedPanels ? kPanel / 2 : outputs;
  for (int64_t o = 0; o < outputs; o += kWidth) {
    const float* gate = y + column_of(o, sums);
    Vec result[] = {load(gate, outputs - o)};
    activate(result, activation);
    if (sums != kUngated) result[0] *= gated_value(load(gate + to_value, outputs - o), activation);
    store(out + o, result[0], outputs - o);
  }
}
