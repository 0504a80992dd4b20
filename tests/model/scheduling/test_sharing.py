"""The prefix cache, and blocks shared between samples and between beams."""

import pytest

from tests.support.fake_runner import continuation, fake_engine
from tests.support.rows import beams, drain, greedy, sampled, scored

PROMPT = list(range(100, 140))


def cached(engine, row):
    drain(engine, row)
    return row.cached_tokens


def test_a_conversation_reuses_its_earlier_turns_generated_tokens_included():
    engine = fake_engine()
    assert cached(engine, greedy(PROMPT, 30)) == 0
    assert cached(engine, greedy([*PROMPT, *continuation(PROMPT, 30), 7], 1)) == 64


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
