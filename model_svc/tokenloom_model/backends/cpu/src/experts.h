// A mixture of experts. Tokens are grouped by expert, so a step reads each expert that it uses once.
//
// An expert is two linear layers, whose sums do not depend on the rows beside them. A token adds
// its experts' outputs by one chain of fused multiply-adds, the best-scored first.
#pragma once

#include "coded_linear.h"
#include "logits.h"

struct Expert {
  const Linear* up;      // Gated, unless there are `values`.
  const Linear* values;  // Set where they are stored in another way than their gates.
  const Linear* down;
};

struct Experts {
  const Expert* each;
  int64_t count, used, activation;
  int64_t normalised;   // Whether the softmax is over the experts used rather than over all.
  const float* scales;  // [count], for their outputs; may be null.
};

// A token's best experts, the lowest of equals first, and their weights.
static void route(const Experts& layer, const float* scores, int32_t* chosen, float* weights,
                  Scratch& scratch) {
  top_k(scores, layer.count, layer.used, chosen, weights, scratch);
  const float* among = layer.normalised ? weights : scores;
  const int64_t n = layer.normalised ? layer.used : layer.count;
  const float peak = weights[0];
  const float total = sum(n, [&](int64_t i) { return exp(load(among + i, n - i, -kInfinity) - peak); });
  // A score that is no number would otherwise just lose, and hide a damaged router.
  const float all = sum(layer.count, [&](int64_t i) { return load(scores + i, layer.count - i); });
  for (int64_t i = 0; i < layer.used; i++) {
    weights[i] = all == all ? exp(splat(weights[i] - peak))[0] / total : all;
    if (layer.scales) weights[i] *= layer.scales[chosen[i]];
  }
}

// Some of one expert's panels, for all the rows that go to it.
struct ExpertTask {
  int32_t expert, part, parts;
};

// An expert is cut into parts only if it is too much of the work to leave to one thread.
static int64_t plan_tasks(const Experts& layer, const int32_t* firsts, int64_t most_tasks,
                          ExpertTask* tasks) {
  constexpr int kFetchRows = 4;  // Fetching an expert takes about as long as computing so many.
  const auto cost = [&](int e) {
    return firsts[e + 1] > firsts[e] ? firsts[e + 1] - firsts[e] + kFetchRows : 0;
  };
  int64_t total = 0, count = 0;
  for (int e = 0; e < layer.count; e++) total += cost(e);
  for (int e = 0; e < layer.count; e++) {
    int parts = ceil_div(cost(e) * most_tasks, total);
    if (layer.each[e].values) parts = std::min(parts, 1);
    for (int part = 0; part < parts; part++) tasks[count++] = {e, part, parts};
  }
  return count;
}

// `gates` and `values` are [count]; the result replaces the first.
static void gate_each(float* gates, const float* values, int64_t count, int activation) {
  for (int64_t i = 0; i < count; i += kWidth) {
    Vec y[] = {load(gates + i, count - i)};
    activate(y, activation);
    store(gates + i, y[0] * gated_value(load(values + i, count - i), activation), count - i);
  }
}

// x and out are [tokens][width], and scores [tokens][count]. `residual` may be null.
static void experts(Team& team, const Experts& layer, const float* x, int64_t tokens,
                    const float* scores, const float* residual, float* out) {
  if (!tokens) return;
  const int64_t width = layer.each->down->outputs, inner = layer.each->down->inputs;
  const int64_t used = layer.used, picks = tokens * used, most_tasks = 4 * team.size() - 3;
  // A pick is one of a token's experts. A row is a pick's place once they are sorted by expert.
  float *hidden, *outputs, *weights;
  int32_t *chosen, *row_of, *token_of, *firsts;
  ExpertTask* tasks;
  team.shared.divide([&](auto take) {
    take(hidden, picks * inner), take(outputs, picks * width), take(weights, picks);
    take(chosen, picks), take(row_of, picks), take(token_of, picks);
    take(firsts, layer.count + 1), take(tasks, layer.count + most_tasks);
  });

  team.run(tokens, [&](int64_t t, Scratch& scratch) {
    route(layer, scores + t * layer.count, chosen + t * used, weights + t * used, scratch);
  });
  std::fill_n(firsts, layer.count + 1, 0);
  for (int64_t pick = 0; pick < picks; pick++) firsts[chosen[pick]]++;
  for (int64_t e = 0; e < layer.count; e++) firsts[e + 1] += firsts[e];
  for (int64_t pick = picks; pick--;) token_of[row_of[pick] = --firsts[chosen[pick]]] = pick / used;

  const int64_t task_count = plan_tasks(layer, firsts, most_tasks, tasks);
  const auto for_tasks = [&](auto work) {
    team.run(task_count, [&](int64_t index, Scratch& scratch) {
      static thread_local Team alone(1);
      const ExpertTask& task = tasks[index];
      alone.share = {task.part, task.parts};
      const int64_t first = firsts[task.expert];
      work(alone, layer.each[task.expert], first, firsts[task.expert + 1] - first, scratch);
    });
  };
  for_tasks([&](Team& alone, const Expert& expert, int64_t first, int64_t rows, Scratch& scratch) {
    float *inputs = scratch.get<float>(rows * (width + inner)), *values = inputs + rows * width;
    for (int64_t r = 0; r < rows; r++) {
      std::copy_n(x + token_of[first + r] * width, width, inputs + r * width);
    }
    float* gated = hidden + first * inner;
    const int activation = expert.values ? int64_t(kIdentity) : layer.activation;
    any_linear(alone, *expert.up, inputs, rows, activation, nullptr, gated);
    if (!expert.values) return;
    any_linear(alone, *expert.values, inputs, rows, kIdentity, nullptr, values);
    gate_each(gated, values, rows * inner, layer.activation);
  });
  for_tasks([&](Team& alone, const Expert& expert, int64_t first, int64_t rows, Scratch&) {
    any_linear(alone, *expert.down, hidden + first * inner, rows, kIdentity, nullptr,
               outputs + first * width);
  });

  team.for_rows(tokens, used * width, [&](int64_t t) {
    for (int64_t i = 0; i < width; i += kWidth) {
      Vec total = {};
      for (int64_t pick = t * used; pick < (t + 1) * used; pick++) {
        total = fma(splat(weights[pick]), load(outputs + row_of[pick] * width + i, width - i), total);
      }
      if (residual) total += load(residual + t * width + i, width - i);
      store(out + t * width + i, total, width - i);
    }
  });
}
