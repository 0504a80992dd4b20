// Rounds a layer's float weights to codes of 4 to 6 bits, with the same result on every machine.
//
// An error in a weight costs in proportion to the size of its input. So each input is scaled until
// it and its weights share their unevenness equally, and each block is then rotated, which leaves
// no outlier among the weights or among the inputs. The layer does the same to its inputs.
#pragma once

#include "quantise.h"
#include "rotation.h"

// Each input's `spread`, given some rows like those that the layer will get, or none.
static void choose_spread(Team& team, const Linear& from, const Linear& to, const float* x,
                          int64_t rows) {
  const int64_t n = from.inputs;
  float* sizes = team.shared.get<float>(from.depth());
  team.run(from.depth() / kDepthUnit, [&](int64_t part, Scratch&) {
    const int64_t first = part * kDepthUnit;
    average(from, first, to.spread, [](Vec weights, int64_t) { return weights * weights; });
    for (int64_t k = first; k < std::min(first + kDepthUnit, n); k++) {
      double squares = 0;
      for (int64_t r = 0; r < rows; r++) squares += double(x[r * n + k]) * x[r * n + k];
      sizes[k] = __builtin_sqrt(squares);
      to.spread[k] = __builtin_sqrtf(to.spread[k]);
    }
  });
  const auto mean = [&](const float* values) {
    return std::max(sum(n, [&](int64_t k) { return load(values + k, n - k); }) / n, 1e-30f);
  };
  // The floor keeps an input that seems to be of no account from being lost altogether.
  constexpr float kFloor = 0.05f;
  const float usual_weight = mean(to.spread), usual_size = mean(sizes);
  for (int64_t k = 0; k < n; k++) {
    const float weight = to.spread[k] / usual_weight + kFloor, size = sizes[k] / usual_size + kFloor;
    to.spread[k] = usual_weight * __builtin_sqrtf(weight / size);
  }
}

// Rounds the N weights that share a scale, for a register of outputs.
template <int N, int Centre>
struct Rounder {
  const Vec* weights;

  // As a float, less the centre.
  static INLINE Vec code(Vec scaled) {
    constexpr float kRounder = 0x1.8p23f;
    return min(max(scaled, splat(-Centre)), splat(Centre - 1)) + kRounder - kRounder;
  }

  // The scale with the least squared error, among those that put the peak near the lowest code.
  INLINE Vec best_scale() const {
    constexpr int kTries = 12, kAtOnce = 4;
    constexpr float kStep = 0.25f;
    Vec highest = {}, lowest = {};
    for (int i = 0; i < N; i++) highest = max(weights[i], highest), lowest = min(weights[i], lowest);
    const Vec peak = highest > -lowest ? highest : lowest;
    const Vec per_code = max(peak, -peak) > 1e-20f ? -1 / peak : Vec{};
    Vec best = {}, best_gain = {};
    for (int first = 0; first < kTries; first += kAtOnce) {
      Vec steps[kAtOnce], along[kAtOnce] = {}, length[kAtOnce] = {};
      UNROLL for (int t = 0; t < kAtOnce; t++) {
        steps[t] = per_code * (Centre + (first + t - kTries / 2) * kStep);
      }
      for (int i = 0; i < N; i++) {
        UNROLL for (int t = 0; t < kAtOnce; t++) {
          const Vec rounded = code(weights[i] * steps[t]);
          along[t] = fma(rounded, weights[i], along[t]);
          length[t] = fma(rounded, rounded, length[t]);
        }
      }
      UNROLL for (int t = 0; t < kAtOnce; t++) {
        const Vec scale = along[t] / max(length[t], splat(1)), gain = scale * along[t];
        best = gain > best_gain ? scale : best;
        best_gain = max(gain, best_gain);
      }
    }
    return best;
  }

  INLINE void round(Vec scale, Words* quads) const {
    const Vec steps = scale != 0 ? 1 / scale : Vec{};
    for (int q = 0; q < N / 4; q++) {
      quads[q] = Words{};
      UNROLL for (int i = 0; i < 4; i++) {
        quads[q] |= (Words)(nearest(code(weights[4 * q + i] * steps)) + Centre) << 8 * i;
      }
    }
  }
};

// Rounds one stripe of a register of outputs, from its rotated weights.
template <class C>
static void round_stripe(const CodedPanels<C>& panels, const Vec* weights, int blocks, char* stripe,
                         int column) {
  constexpr int N = 4 * C::kScaleQuads, kScales = CodedPanels<C>::kScales;
  const int count = blocks * panels.kBlockScales;
  Vec scales[kScales], peak = {};
  for (int i = 0; i < count; i++) {
    scales[i] = Rounder<N, C::kCentre>{weights + i * N}.best_scale();
    peak = max(max(scales[i], -scales[i]), peak);
  }
  const Shorts halves = round_to_halves(max(peak / 127, splat(0x1p-24f)));
  memcpy(stripe + column * 2, &halves, sizeof halves);
  const Vec step = load_halves(stripe + column * 2);
  Words bytes[kScales / 4] = {}, quads[kStripeBlocks * kBlockQuads];
  for (int i = 0; i < count; i++) {
    const Vec multiple = Rounder<N, 128>::code(scales[i] / step);
    bytes[i / 4] |= ((Words)nearest(multiple) & 255) << i % 4 * 8;
    Rounder<N, C::kCentre>{weights + i * N}.round(step * multiple, quads + i * C::kScaleQuads);
  }
  for (int i = 0; i < kScales / 4; i++) {
    memcpy(stripe + kHalfLine + i * kWordLine + column * 4, bytes + i, sizeof(Words));
  }
  for (int b = 0; b < blocks; b++) panels.put_codes(stripe, b, column, quads + b * kBlockQuads);
}

template <class C>
static void round_panel(const Linear& from, const CodedPanels<C>& panels, int64_t p,
                        Scratch& scratch) {
  for (int64_t s = 0; s < panels.stripes; s++) {
    const int64_t first = s * kStripeInputs, blocks = panels.blocks_in(s);
    const char* source = from.panel(p) + first * kPanel * from.weight_bytes();
    const float* wide = widen(from, source, blocks * kBlockInputs, scratch);
    float factors[kStripeInputs] = {};
    for (int64_t k = 0; k < std::min<int64_t>(kStripeInputs, from.inputs - first); k++) {
      factors[k] = 1.f / kBlockInputs / panels.layer.spread[first + k];
    }
    for (int column = 0; column < kPanel; column += kWidth) {
      Vec weights[kStripeInputs];
      for (int k = 0; k < blocks * kBlockInputs; k += kBlockInputs) {
        Vec block[kBlockInputs];
        UNROLL for (int i = 0; i < kBlockInputs; i++) {
          block[i] = load(wide + (k + i) * kPanel + column) * factors[k + i];
        }
        rotate_across(block);
        std::copy_n(block, kBlockInputs, weights + k);
      }
      round_stripe(panels, weights, blocks, panels.stripe(p, s), column);
    }
  }
}

// `to` has the shape of `from`, its spread and kNested scaling, and is to be filled in.
static void round_to_codes(Team& team, const Linear& from, const Linear& to) {
  const auto run = [&](auto codes) {
    const CodedPanels<decltype(codes)> panels{to};
    team.run(to.panel_count(),
             [&](int64_t p, Scratch& scratch) { round_panel(from, panels, p, scratch); });
  };
  if (to.codes == kFourBits) run(FourBits());
  else if (to.codes == kFiveBits) run(FiveBits());
  else run(SixBits());
}
