// The C interface that library.py loads. This one source is compiled once per instruction set.
#include "alignment.h"
#include "attention_bands.h"
#include "coded_linear.h"
#include "coded_packing.h"
#include "coded_rounding.h"
#include "delta_net.h"
#include "experts.h"
#include "linear.h"
#include "logits.h"
#include "lora.h"
#include "mel.h"
#include "norms.h"
#include "penalties.h"
#include "quantise.h"
#include "replay.h"
#include "sampling.h"
#include "screen.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// How many of the builds portable, avx2 and avx512 this processor runs. Ask the portable one.
EXPORT int64_t tl_runnable_builds() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
  return avx512 ? 3 : 2;
#else
  return 1;
#endif
}

EXPORT bool tl_multiplies_bfloat16() { return has_bfloat16_products(); }

EXPORT Team* tl_start_team(int64_t threads) { return new Team(threads); }

EXPORT void tl_stop_team(Team* team) { delete team; }

EXPORT void tl_embed(Team* team, const Linear* table, const int32_t* ids, int64_t count,
                     float* out) {
  team->for_rows(count, table->inputs * kLanes, [&](int64_t i) {
    float* row = out + i * table->inputs;
    if (table->form != kCoded) return read_output(*table, ids[i], row);
    with_codes(*table, [&](auto codes) {
      read_coded_output(CodedPanels<decltype(codes)>{*table}, ids[i], row);
    });
  });
}

EXPORT void tl_add_rows(Team* team, float* x, int64_t rows, int64_t n, const float* table,
                        const int32_t* ids) {
  team->for_rows(rows, n, [&](int64_t r) {
    for (int64_t i = 0; i < n; i++) x[r * n + i] += table[ids[r] * n + i];
  });
}

EXPORT void tl_add(Team* team, float* x, int64_t rows, int64_t n, const float* y) {
  team->for_rows(rows, n, [&](int64_t r) {
    for (int64_t i = r * n; i < (r + 1) * n; i++) x[i] += y[i];
  });
}

// y has n columns, or one.
EXPORT void tl_multiply(Team* team, float* x, int64_t rows, int64_t n, const float* y,
                        int64_t columns, int64_t activation) {
  team->for_rows(rows, n, [&](int64_t r) {
    for (int64_t i = 0; i < n; i += kWidth) {
      Vec factor[] = {columns == n ? load(y + r * n + i, n - i) : splat(y[r])};
      activate(factor, activation);
      store(x + r * n + i, load(x + r * n + i, n - i) * factor[0], n - i);
    }
  });
}

EXPORT void tl_soft_cap(Team* team, float* x, int64_t rows, int64_t n, float cap) {
  team->for_rows(rows, n, [&](int64_t r) {
    for (int64_t i = 0; i < n; i += kWidth) {
      store(x + r * n + i, soft_cap(load(x + r * n + i, n - i), cap), n - i);
    }
  });
}

EXPORT void tl_take_parts(Team* team, const float* x, int64_t rows, int64_t n, const int32_t* parts,
                          int64_t count, int64_t size, float* out) {
  team->for_rows(rows, count * size, [&](int64_t r) {
    for (int64_t p = 0; p < count; p++) {
      std::copy_n(x + r * n + parts[p] * size, size, out + (r * count + p) * size);
    }
  });
}

EXPORT void tl_put_columns(Team* team, const float* x, int64_t rows, int64_t n, float* out,
                           int64_t first, int64_t width) {
  team->for_rows(rows, n, [&](int64_t r) { std::copy_n(x + r * n, n, out + r * width + first); });
}

EXPORT void tl_scale(Team* team, float* x, int64_t rows, int64_t n, float factor) {
  team->for_rows(rows, n, [&](int64_t r) {
    for (int64_t i = r * n; i < (r + 1) * n; i++) x[i] *= factor;
  });
}

EXPORT void tl_take_rows(Team* team, const float* x, int64_t n, const int32_t* ids, int64_t rows,
                         float* out) {
  team->for_rows(rows, n, [&](int64_t r) { std::copy_n(x + ids[r] * n, n, out + r * n); });
}

EXPORT void tl_mel_decades(Team* team, const double* cos, const double* sin, const int64_t* bins,
                           const float* weights, int64_t width, int64_t mels,
                           const int16_t* signal, int64_t frames, float* out) {
  mel_decades(*team, MelBank{cos, sin, bins, weights, width, mels}, signal, frames, out);
}

EXPORT void tl_pack(Team* team, const Linear* layer, const char* const* rows) {
  team->run(layer->panel_count(), [&](int64_t p, Scratch&) {
    const auto pack = layer->form == kFloat8    ? pack_panel<uint8_t>
                      : layer->form == kFloat16 ? pack_panel<uint16_t>
                                                : pack_panel<uint32_t>;
    pack(rows + p * kPanel, layer->inputs * layer->weight_bytes(), layer->panel(p));
  });
}

EXPORT void tl_pack_blocks(Team* team, const Linear* layer, int64_t type,
                           const uint8_t* const* rows) {
  pack_blocks(*team, *layer, type, rows);
}

EXPORT void tl_pack_groups(Team* team, const Linear* layer, int64_t size, const uint8_t* const* rows,
                           const float* const* scales, const uint8_t* const* zeros) {
  pack_groups(*team, *layer, size, rows, scales, zeros);
}

EXPORT void tl_round_to_codes(Team* team, const Linear* from, const Linear* to, const float* x,
                              int64_t rows) {
  choose_spread(*team, *from, *to, x, rows);
  round_to_codes(*team, *from, *to);
}

EXPORT void tl_quantise(Team* team, const Linear* from, const Linear* to) {
  quantise(*team, *from, *to);
}

EXPORT void tl_linear(Team* team, const Linear* layer, const float* x, int64_t rows,
                      int64_t activation, const float* residual, float* out) {
  any_linear(*team, *layer, x, rows, activation, residual, out);
}

EXPORT void tl_experts(Team* team, const Experts* layer, const float* x, int64_t rows,
                       const float* scores, const float* residual, float* out) {
  experts(*team, *layer, x, rows, scores, residual, out);
}

EXPORT void tl_delta_net(Team* team, const DeltaNet* layer, const int32_t* table, int64_t segments,
                         int64_t table_width, const float* qkv, const float* gates, float* out) {
  delta_net(*team, *layer, table, segments, table_width, qkv, gates, out);
}

EXPORT void tl_delay(Team* team, const StateSlot* slot, const int32_t* table, int64_t segments,
                     int64_t table_width, int64_t width, int64_t piece, const float* x, float* out) {
  delay(*team, *slot, table, segments, table_width, width, piece, x, out);
}

EXPORT void tl_screened_head(Team* team, const Linear* head, const Linear* copy, const float* x,
                             int64_t rows, const int32_t* best, float* out) {
  screened_head(*team, *head, *copy, x, rows, best, out);
}

EXPORT void tl_layer_norm(Team* team, const float* x, int64_t rows, int64_t n, const float* weight,
                          const float* bias, float eps, float* out) {
  team->for_rows(rows, n, [&](int64_t r) {
    layer_norm(x + r * n, n, weight, bias, eps, out + r * n);
  });
}

EXPORT void tl_rms_norm(Team* team, const float* x, int64_t rows, int64_t n, const float* weight,
                        float eps, float* out) {
  team->for_rows(rows, n, [&](int64_t r) { rms_norm(x + r * n, n, weight, eps, out + r * n); });
}

EXPORT void tl_head_norm(Team* team, float* qkv, int64_t rows, int64_t width, int64_t heads,
                         int64_t dim, const float* weights, float eps) {
  team->for_rows(rows, width, [&](int64_t r) {
    for (int64_t h = 0; h < heads; h++) {
      float* head = qkv + r * width + h * dim;
      rms_norm(head, dim, weights + h * dim, eps, head);
    }
  });
}

EXPORT void tl_rotary(Team* team, float* qkv, int64_t rows, int64_t width, int64_t heads,
                      int64_t dim, int64_t turned, int64_t gap, const int32_t* angles,
                      const float* table) {
  team->for_rows(rows, width, [&](int64_t r) {
    for (int64_t h = 0; h < heads; h++) {
      rotate(qkv + r * width + h * dim, turned / 2, gap, table + angles[r] * turned);
    }
  });
}

EXPORT void tl_attention(Team* team, const Attention* layer, const float* qkv,
                         const int32_t* positions, const int32_t* starts, const int32_t* blocks,
                         int64_t sequences, int64_t table_width, float* out) {
  const Batch batch{positions, starts, blocks, sequences, table_width};
  with_cache(*layer, [&](const auto& cached) { attention(*team, cached, batch, qkv, out); });
}

EXPORT void tl_write_cache(Team* team, const Attention* layer, const float* kv,
                           const int32_t* positions, const int32_t* starts, const int32_t* blocks,
                           int64_t sequences, int64_t table_width) {
  const Batch batch{positions, starts, blocks, sequences, table_width};
  const int64_t stride = 2 * layer->kv_heads * layer->head_dim;
  with_cache(*layer, [&](const auto& cached) { write_cache(*team, cached, batch, kv, stride); });
}

EXPORT void tl_full_attention(Team* team, const Attention* layer, const float* queries,
                              const int32_t* starts, const int32_t* blocks, int64_t sequences,
                              int64_t table_width, int64_t length, float* out) {
  const Batch batch{nullptr, starts, blocks, sequences, table_width};
  with_cache(*layer, [&](const auto& cached) {
    full_attention(*team, cached, batch, length, queries, out);
  });
}

EXPORT void tl_attention_weights(Team* team, const Attention* layer, int64_t head,
                                 const int32_t* blocks, int64_t length, const float* queries,
                                 int64_t tokens, float* out) {
  with_cache(*layer, [&](const auto& cached) {
    attention_weights(*team, cached, head, blocks, length, queries, tokens, out);
  });
}

EXPORT void tl_add_standardised(Team* team, float* total, int64_t rows, int64_t columns,
                                const float* weights, int64_t stride, int64_t width) {
  add_standardised(*team, total, rows, columns, weights, stride, width);
}

EXPORT void tl_penalise(Team* team, float* scores, int64_t rows, int64_t n,
                        const Penalties* const* penalties) {
  team->run(rows, [&](int64_t r, Scratch& scratch) {
    if (penalties[r]) penalise(scores + r * n, n, *penalties[r], scratch);
  });
}

EXPORT void tl_mask(Team* team, float* scores, int64_t rows, int64_t n,
                    const uint8_t* const* masks) {
  team->for_rows(rows, n, [&](int64_t r) {
    if (masks[r]) mask(scores + r * n, n, masks[r]);
  });
}

// A gated layer's sums and biases as they lie in its panels: [rows][panels][kPanel].
EXPORT void tl_ungated_linear(Team* team, const Linear* layer, const float* x, int64_t rows,
                              float* out) {
  Linear ungated = *layer;
  ungated.outputs = layer->panel_count() * kPanel, ungated.gated = false;
  tl_linear(team, &ungated, x, rows, kIdentity, nullptr, out);
}

EXPORT void tl_add_loras(Team* team, const Loras* loras, const float* x, int64_t rows,
                         const int32_t* adapters, int64_t sums, int64_t columns, float* y) {
  add_loras(*team, *loras, x, rows, adapters, sums, columns, y);
}

EXPORT void tl_activate(Team* team, const float* y, int64_t rows, int64_t columns, int64_t sums,
                        int64_t outputs, int64_t activation, float* out) {
  team->for_rows(rows, columns, [&](int64_t r) {
    activate_sums(y + r * columns, sums, outputs, activation, out + r * outputs);
  });
}

EXPORT void tl_log_softmax(Team* team, const float* logits, int64_t rows, int64_t n, float* out) {
  team->for_rows(rows, n, [&](int64_t r) { log_softmax(logits + r * n, n, out + r * n); });
}

EXPORT void tl_top_k(Team* team, const float* values, int64_t rows, int64_t n, int64_t k,
                     int32_t* ids, float* out) {
  team->run(k ? rows : 0, [&](int64_t r, Scratch& scratch) {
    top_k(values + r * n, n, k, ids + r * k, out + r * k, scratch);
  });
}

EXPORT void tl_sample(Team* team, const float* logits, int64_t rows, int64_t n, const SamplingParams* draws,
                      int32_t* out) {
  team->run(rows, [&](int64_t r, Scratch& scratch) {
    out[r] = sample(logits + r * n, n, draws[r], scratch);
  });
}

EXPORT void tl_replay(const Call* calls, int64_t count) {
  for (const Call* call = calls; call < calls + count; call++) call->kernel(call->arguments);
}

#define REPLAYABLE(kernel) \
  EXPORT void kernel##_replayed(const int64_t* arguments) { unpack(kernel, arguments); }

REPLAYABLE(tl_embed)
REPLAYABLE(tl_add_rows)
REPLAYABLE(tl_add)
REPLAYABLE(tl_multiply)
REPLAYABLE(tl_put_columns)
REPLAYABLE(tl_scale)
REPLAYABLE(tl_take_rows)
REPLAYABLE(tl_take_parts)
REPLAYABLE(tl_linear)
REPLAYABLE(tl_ungated_linear)
REPLAYABLE(tl_add_loras)
REPLAYABLE(tl_activate)
REPLAYABLE(tl_experts)
REPLAYABLE(tl_delta_net)
REPLAYABLE(tl_delay)
REPLAYABLE(tl_layer_norm)
REPLAYABLE(tl_rms_norm)
REPLAYABLE(tl_head_norm)
REPLAYABLE(tl_rotary)
REPLAYABLE(tl_attention)
REPLAYABLE(tl_write_cache)
