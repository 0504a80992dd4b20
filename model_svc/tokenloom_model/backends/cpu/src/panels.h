// How a linear layer's weights lie in memory. Exported models hold these bytes, so they are frozen.
#pragma once

#include "team.h"

constexpr int kPanel = 32;  // Outputs per panel of weights.
constexpr int kPanelVecs = kPanel / kWidth;
constexpr int kDepthUnit = 32;  // Inputs are padded with zeros to a multiple of this.
constexpr int kGroup = 128;     // Inputs that share an int8 scale.

// The values of tokenloom_model.backends.cpu.weights.Form, each with the shape of a panel.
enum Form : int64_t {
  kFloat32,          // [depth][kPanel]
  kFloat16,          // [depth][kPanel]
  kBfloat16,         // [depth / 2][kPanel][2]
  kBfloat16Rounded,  // The same, and the inputs may be rounded to bfloat16 too.
  kInt8,             // [depth / 2][kPanel][2]
  kFloat8,           // [depth][kPanel] in E4M3, to be multiplied by `scales`
  kCoded,            // See coded_panels.h.
};

struct Linear {
  char* panels;
  const float* bias;  // [outputs], padded and ordered like the panels; may be null.
  int64_t inputs, outputs;
  int64_t gated;  // A panel holds 16 gates and then the 16 values that they scale.
  Form form;

  // With kInt8, a weight is centre[input] + spread[input] * scale * byte.
  float* scales;  // [panels][groups][kPanel]
  float* centre;  // [depth]
  float* spread;  // [depth]. A kCoded layer that has it multiplies its inputs by it, and rotates them.
  // [panels][2]. Before centre and spread, the greatest length of any of a panel's outputs' vectors
  // of rounding errors, and of their vectors of weights.
  float* lengths;

  int64_t codes, scaling, blocks_per_scale;  // With kCoded.
  const int32_t* order;                      // With kCoded, each column's input; may be null.

  int64_t depth() const { return round_up(inputs, kDepthUnit); }
  int64_t groups() const { return ceil_div(inputs, kGroup); }
  int64_t outputs_per_panel() const { return gated ? kPanel / 2 : kPanel; }
  int64_t panel_count() const { return ceil_div(outputs, outputs_per_panel()); }
  int64_t weight_bytes() const { return form == kFloat32 ? 4 : form >= kInt8 ? 1 : 2; }
  int64_t panel_bytes() const { return depth() * kPanel * weight_bytes(); }
  char* panel(int64_t index) const { return panels + index * panel_bytes(); }
  float* panel_scales(int64_t index) const { return scales + index * groups() * kPanel; }
};

// Fills a panel of zeros from its outputs' rows, which are of its type and null for padding. A Unit
// is what stays together: one weight, or a pair in bfloat16.
template <class Unit>
static void pack_panel(const char* const* rows, int64_t row_bytes, char* panel) {
  // A line of each row at a time, so that both sides stay cached, and never more than the padding.
  constexpr int64_t kLine = std::min<int64_t>(64, kDepthUnit * sizeof(Unit));
  for (int64_t at = 0; at < row_bytes; at += kLine) {
    Unit* target = reinterpret_cast<Unit*>(panel + at * kPanel);
    for (int column = 0; column < kPanel; column++) {
      if (!rows[column]) continue;
      Unit line[kLine / sizeof(Unit)] = {};
      if (at + kLine <= row_bytes) memcpy(line, rows[column] + at, kLine);
      else memcpy(line, rows[column] + at, row_bytes - at);
      for (size_t i = 0; i < kLine / sizeof(Unit); i++) target[i * kPanel + column] = line[i];
    }
  }
}

// Each of these reads the weights of input k for a register of outputs, from `column` on.

struct Float32Weights {
  static constexpr int kBytes = 4;
  static INLINE Vec at(const char* panel, int64_t k, int column) {
    return read<Vec>(panel + (k * kPanel + column) * 4);
  }
};

struct Float16Weights {
  static constexpr int kBytes = 2;
  static INLINE Vec at(const char* panel, int64_t k, int column) {
    return load_halves(panel + (k * kPanel + column) * 2);
  }
};

struct Bfloat16Weights {
  static constexpr int kBytes = 2;
  static INLINE Vec at(const char* panel, int64_t k, int column) {
    const Words pairs = read<Words>(panel + ((k >> 1) * kPanel + column) * 4);
    return (Vec)(k & 1 ? pairs & 0xffff0000 : pairs << 16);
  }
};

// Unscaled. With its bits moved into place, an E4M3 number is a half of 1/256 its value.
struct Float8Weights {
  static INLINE Vec at(const char* panel, int64_t k, int column) {
    const Shorts halves = (load_bytes(panel + k * kPanel + column) * 128) & int16_t(0xbf80);
    return load_halves(reinterpret_cast<const char*>(&halves)) * 256;
  }
};

// Calls f with the reader for a layer of 16-bit or 32-bit floats.
template <class F>
static INLINE void with_weights(const Linear& layer, F f) {
  if (layer.form == kFloat32) return f(Float32Weights());
  if (layer.form == kFloat16) return f(Float16Weights());
  f(Bfloat16Weights());
}

// The weights of `depth` inputs of such a layer, from somewhere in a panel, as [depth][kPanel] floats.
static const float* widen(const Linear& layer, const char* panel, int64_t depth, Scratch& scratch) {
  if (layer.form == kFloat32) return reinterpret_cast<const float*>(panel);
  float* wide = scratch.get<float>(depth * kPanel);
  with_weights(layer, [&](auto weights) {
    for (int64_t pair = 0; pair < depth / 2; pair++) {
      UNROLL for (int i = 0; i < 2 * kPanel; i += kWidth) {
        const char* two_inputs = panel + pair * 2 * kPanel * weights.kBytes;
        store(wide + pair * 2 * kPanel + i, weights.at(two_inputs, i / kPanel, i % kPanel));
      }
    }
  });
  return wide;
}

// The same for up to kGroup inputs of a kFloat8 layer, which have these scales.
static const float* widen_float8(const char* panel, const float* scales, int64_t depth,
                                 Scratch& scratch) {
  float* wide = scratch.get<float>(depth * kPanel);
  for (int64_t k = 0; k < depth; k++) {
    UNROLL for (int i = 0; i < kPanel; i += kWidth) {
      store(wide + k * kPanel + i, Float8Weights::at(panel, k, i) * load(scales + i));
    }
  }
  return wide;
}

// Reads one output's weights back out of its panel, so that a tied embedding is stored once.
static void read_output(const Linear& layer, int64_t output, float* out) {
  const char* panel = layer.panel(output / kPanel);
  const int column = output % kPanel, lane = column % kWidth;
  if (layer.form < kInt8) {
    return with_weights(layer, [&](auto weights) {
      for (int64_t k = 0; k < layer.inputs; k++) out[k] = weights.at(panel, k, column - lane)[lane];
    });
  }
  const float* scales = layer.panel_scales(output / kPanel) + column;
  for (int64_t k = 0; k < layer.inputs; k++) {
    if (layer.form == kFloat8) {
      out[k] = Float8Weights::at(panel, k, column - lane)[lane] * scales[k / kGroup * kPanel];
      continue;
    }
    const int8_t byte = panel[(k / 2 * kPanel + column) * 2 + k % 2];
    out[k] = layer.centre[k] + layer.spread[k] * (scales[k / kGroup * kPanel] * byte);
  }
}
