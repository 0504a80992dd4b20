// Recurrent states, which lie in the cache's blocks as units of one size. See cache/state.py.
#pragma once

#include "team.h"

// One layer's units.
struct StateSlot {
  float* cache;
  int64_t block_stride, units_per_block, unit_floats;
  int64_t first, units;

  // Null if the list of blocks is none.
  float* unit(const int32_t* blocks, int64_t index) const {
    if (*blocks < 0) return nullptr;
    const int64_t at = first + index;
    return cache + blocks[at / units_per_block] * block_stride + at % units_per_block * unit_floats;
  }
};

// Some tokens of one sequence, and one unit of each of its lists of blocks.
struct Segment {
  int64_t first, count;  // Of the batch's rows.
  const float* source;   // Null: zeros.
  float* target;         // Null: the state that follows is not kept.
  float* log;            // Set: the tokens' inputs are written there, or read if there are no others.
};

// Calls task(segment, unit, scratch) for each row of the table and each unit. A segment that is not
// in place may read what an earlier one writes, so one task takes all of those in order.
template <class Task>
static void for_segments(Team& team, const StateSlot& slot, const int32_t* table, int64_t segments,
                         int64_t width, Task task) {
  const int64_t blocks = (width - 2) / 3;
  const auto in_place = [&](const int32_t* row) { return row[2] >= 0 && row[2] == row[2 + blocks]; };
  team.run(slot.units * segments, [&](int64_t number, Scratch& scratch) {
    const int64_t unit = number / segments, own = number % segments;
    const auto run = [&](const int32_t* row) {
      const auto list = [&](int which) { return slot.unit(row + 2 + which * blocks, unit); };
      task(Segment{row[0], row[1] - row[0], list(0), list(1), list(2)}, unit, scratch);
    };
    for (int64_t s = 0; !own && s < segments; s++) {
      if (!in_place(table + s * width)) run(table + s * width);
    }
    if (in_place(table + own * width)) run(table + own * width);
  });
}

// Each token's vector takes the place of the next one's. A unit holds `piece` values of the last.
// x and out are [tokens][width]. With neither, the segments' logs are the inputs.
static void delay(Team& team, const StateSlot& slot, const int32_t* table, int64_t segments,
                  int64_t table_width, int64_t width, int64_t piece, const float* x, float* out) {
  for_segments(team, slot, table, segments, table_width, [&](Segment s, int64_t unit, Scratch&) {
    const int64_t column = unit * piece, count = std::min(piece, width - column);
    const auto copy = [&](const float* from, float* to) {
      if (from) memmove(to, from, count * sizeof(float));
      else std::fill_n(to, count, 0.f);
    };
    const float* last = s.source;
    for (int64_t t = 0; t < s.count; t++) {
      const int64_t at = (s.first + t) * width + column;
      if (out) copy(last, out + at);
      last = x ? x + at : s.log + t * piece;
      if (x && s.log) copy(last, s.log + t * piece);
    }
    if (s.target) copy(last, s.target);
  });
}
