"""The prefix cache, and blocks shared between samples and between beams."""

import pytest

from tests.support.fake_runner import continuation, fake_engine
from tests.support.rows import beams, bulk, drain, greedy, sampled, scored, sent_by
from tokenloom_model.cache.pool import STALE_SECONDS

PROMPT = list(range(100, 140))


def cached(engine, row):
    drain(engine, row)
    return row.cached_tokens


def test_a_conversation_reuses_its_earlier_turns_generated_tokens_included():
    engine = fake_engine()
    assert cached(engine, greedy(PROMPT, 30)) == 0
    assert cached(engine, greedy([*PROMPT, *continuation(PROMPT, 30), 7], 1)) == 69


def test_a_part_filled_block_serves_one_prompt_that_goes_on_from_all_of_it():
    engine = fake_engine()
    drain(engine, greedy(PROMPT, 1))
    assert cached(engine, greedy([*PROMPT[:-1], 0, 1], 1)) == 32
    assert cached(engine, greedy([*PROMPT, 1], 1, scope=b"other")) == 0
    drain(engine, *(rows := [greedy([*PROMPT, token], 20) for token in (1, 2)]))
    assert [row.cached_tokens for row in rows] == [40, 32]


def test_a_block_is_reused_only_after_the_same_tokens_and_in_the_same_scope():
    engine = fake_engine()
    drain(engine, greedy(PROMPT, 1))
    assert cached(engine, greedy([0, *PROMPT[1:]], 1)) == 0
    assert cached(engine, greedy(PROMPT, 1, scope=b"other")) == 0
    assert cached(engine, greedy(PROMPT[:32], 1)) == 16  # The last token's logits are needed.
    assert cached(engine, greedy(PROMPT, 1)) == 32


@pytest.mark.parametrize("bound", [{"blocks": 4}, {"max_unused": 3}])
def test_unused_blocks_are_evicted_oldest_first(bound):
    engine = fake_engine(**bound)
    a, b, c, d = ([token] * 17 for token in range(4))
    for prompt in (a, b, c, a, d):
        drain(engine, greedy(prompt, 1))
    assert [cached(engine, greedy(prompt, 1)) for prompt in (a, c, d, b)] == [16, 16, 16, 0]


def test_scoring_reuses_only_what_comes_before_the_first_scored_token():
    engine = fake_engine()
    drain(engine, greedy(PROMPT, 1))
    for score_from, reused in [(1, 0), (16, 0), (17, 16), (35, 32)]:
        assert cached(engine, row := scored(PROMPT, score_from)) == reused
        assert [-logprob.value for logprob in row.prompt_logprobs] == list(range(score_from, 40))


@pytest.mark.parametrize("max_unused", [None, 0])
def test_samples_that_start_together_hold_and_compute_one_prompt(max_unused):
    rows = [sampled(PROMPT, 2, sequence_index=index) for index in range(4)]
    engine = fake_engine(*rows, step_tokens=99, max_unused=max_unused)
    engine.step()
    assert engine.runner.computed == 32 + 4 * 8
    assert engine.scheduler.blocks.available == 64 - (2 + 4)
    drain(engine)
    assert cached(engine, greedy(PROMPT, 1)) == (0 if max_unused == 0 else 32)


def test_beams_compute_each_token_once_and_copy_on_write():
    engine = fake_engine(row := beams(PROMPT, 20, 3), blocks=row.peak_blocks)
    drain(engine)
    assert (engine.runner.computed, engine.scheduler.preemptions) == (40 + 19 * 3, 0)
    assert engine.runner.copies > 0


def first_turns(engine, caller, count):
    """Has conversations of four blocks each, and returns the prompts of their second turns."""
    prompts = [[200 + index] * 60 for index in range(count)]
    drain(engine, *sent_by(caller, *(greedy(prompt, 8) for prompt in prompts)))
    return [[*prompt, *continuation(prompt, 8), 7] for prompt in prompts]


def flood(count):
    return [greedy([300 + index] * 33, 1) for index in range(count)]


def found(engine, prompts):
    return [cached(engine, *sent_by("b", greedy(prompt, 1))) for prompt in prompts]


def test_conversations_fill_the_cache_beyond_what_bulk_work_may_keep():
    engine = fake_engine(blocks=100, max_bulk=4)
    assert found(engine, first_turns(engine, "b", 24)) == [64] * 24


def test_bulk_work_keeps_few_blocks_and_evicts_no_conversation_that_it_can_run_beside():
    engine = fake_engine(blocks=100, max_bulk=8, max_sequences=2)
    drain(engine, *map(bulk, flood(200)))
    assert sum(block[0] is not None for block in engine.runner.cache) <= 8 + 2 * 3
    prompts = first_turns(engine, "b", 23)
    drain(engine, *sent_by("b", *map(bulk, [greedy(prompts[0][:64], 1), *flood(200)])))
    assert found(engine, prompts) == [64] * 23


def test_a_conversation_keeps_a_prefix_that_bulk_work_computed():
    engine = fake_engine(max_bulk=2)
    drain(engine, bulk(greedy(PROMPT, 1)))
    assert found(engine, [PROMPT]) == [32]
    drain(engine, *map(bulk, flood(9)))
    assert found(engine, [PROMPT]) == [32]


@pytest.mark.parametrize(("idle_seconds", "kept"), [(0, 64), (STALE_SECONDS + 1, 0)])
def test_a_caller_that_floods_the_cache_evicts_only_its_own_blocks_and_stale_ones(
    idle_seconds, kept
):
    engine = fake_engine(blocks=100)
    prompts = first_turns(engine, "b", 10)
    engine.scheduler.blocks.now += idle_seconds
    drain(engine, *sent_by("a", *flood(300)))
    assert found(engine, prompts) == [kept] * 10


def test_a_caller_that_filled_the_cache_makes_room_for_a_newcomer():
    engine = fake_engine(blocks=100)
    drain(engine, *sent_by("a", *flood(300)))
    assert found(engine, first_turns(engine, "b", 10)) == [64] * 10


def test_the_cache_takes_no_more_memory_for_unused_blocks_once_it_may_not_grow():
    engine = fake_engine(blocks=100, max_sequences=1)
    drain(engine, *flood(5))
    engine.scheduler.blocks.may_grow = False
    drain(engine, *flood(50))
    assert sum(block[0] is not None for block in engine.runner.cache) == 5 * 3
    assert cached(engine, greedy([1] * 800, 1)) == 0  # A running row still gets what it needs.


def test_with_no_room_for_bulk_work_the_cache_is_off():
    engine = fake_engine(max_bulk=0)
    assert found(engine, [PROMPT, PROMPT]) == [0, 0]
