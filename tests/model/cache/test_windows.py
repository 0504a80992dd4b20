"""Windowed layers hold blocks for their windows only, and their prefixes are still found."""

import pytest

from tests.support.fake_runner import continuation, fake_engine
from tests.support.rows import answer, beams, drain, greedy
from tokenloom_model.cache.layout import CacheLayout, Cross, Full, Slot, Window
from tokenloom_model.cache.pool import blocks_for

MIXED = CacheLayout.of([Window(32), Window(32), Full()])


def in_use(engine):
    return engine.scheduler.blocks.size - engine.scheduler.blocks.available


@pytest.mark.parametrize(
    ("layers", "groups", "size"), [(26, 7, 4), (34, 7, 5), (48, 6, 8), (62, 7, 10)]
)
def test_gemma_3s_layers_fill_a_few_groups_of_one_size(layers, groups, size):
    kinds = [Window(512) if (n + 1) % 6 else Full() for n in range(layers)]
    layout = CacheLayout.of(kinds)
    assert (len(layout.groups), 1 + max(slot.layer for slot in layout.slots)) == (groups, size)
    assert [layout.groups[slot.group] for slot in layout.slots] == kinds
    assert len(set(layout.slots)) == layers


def test_layers_of_one_kind_are_one_group_beside_their_cross_attention():
    layout = CacheLayout.of([Full(), Cross(), Full(), Cross()])
    assert layout.groups == (Full(),)
    assert layout.slots == (Slot(0, 0), Slot(0, 0), Slot(0, 1), Slot(0, 1))


def test_a_long_row_holds_blocks_for_its_window_only():
    engine = fake_engine(
        row := greedy([1] * 300, 100), blocks=4, step_tokens=16, layout=CacheLayout.of([Window(32)])
    )
    held = []
    while not engine.scheduler.idle:
        engine.step()
        held.append(in_use(engine))
    assert max(held) == 3
    assert engine.scheduler.preemptions == 0
    assert row.sequences[0].tokens[300:] == continuation([1] * 300, 100)


def test_only_the_full_layers_of_a_mixed_model_grow():
    engine = fake_engine(greedy([1] * 320, 5), layout=MIXED)
    for _ in range(5):
        engine.step()
    assert in_use(engine) == blocks_for(320) + 2 * blocks_for(32)


def test_the_longest_sequence_counts_what_windows_free():
    scheduler = fake_engine(blocks=48, step_tokens=16, layout=MIXED).scheduler
    assert (scheduler.tokens_in(48), scheduler.longest_sequence(4096)) == (256, 640)
    assert scheduler.can_run(greedy([1] * 600, 40))
    assert not scheduler.can_run(greedy([1] * 600, 41))


def test_the_next_turn_needs_only_the_last_windows_from_the_cache():
    engine = fake_engine(first := greedy([1] * 300, 10), blocks=32, step_tokens=16, layout=MIXED)
    drain(engine)
    drain(engine, second := greedy([*first.sequences[0].tokens, 2, 3], 5))
    assert second.cached_tokens == 309


@pytest.mark.parametrize(("blocks", "cached"), [(128, 96), (32, 0)])
def test_a_prompt_that_branches_early_hits_only_while_those_windows_are_cached(blocks, cached):
    engine = fake_engine(greedy([1] * 300, 1), blocks=blocks, step_tokens=16, layout=MIXED)
    drain(engine)
    drain(engine, row := greedy([1] * 100 + [2], 3))
    assert row.cached_tokens == cached


def test_beams_fit_wherever_they_would_without_windows():
    def search():
        return beams([1] * 90, 20, 8)

    row = search()
    engine = fake_engine(row, blocks=3 * row.peak_blocks, layout=MIXED)
    assert answer(drain(engine), row) == answer(drain(fake_engine(alone := search())), alone)
