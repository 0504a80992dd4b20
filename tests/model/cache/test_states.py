"""Recurrent states on the fake runner, which checks each state that a step reads."""

import pytest

from tests.support.fake_runner import HYBRID, continuation, fake_engine
from tests.support.rows import answer, beams, drain, greedy, scored, sent_by
from tokenloom_model.cache.state import snapshot_positions

END, STATE = 0, HYBRID.state_blocks


def text(seed, length):
    return [100 + (seed * 1000 + n) for n in range(length)]


def hybrid(*rows, blocks=400, **options):
    return fake_engine(*rows, blocks=blocks, layout=HYBRID, **options)


def cached(engine, prompt, new_tokens=1, **options):
    drain(engine, row := greedy(prompt, new_tokens, **options))
    assert row.sequences[0].tokens[len(prompt) :] == continuation(prompt, new_tokens)
    return row.cached_tokens


def test_a_turn_that_repeats_the_answer_goes_on_from_its_last_token():
    engine, prompt = hybrid(), text(1, 50)
    for turn in range(5):
        assert cached(engine, prompt, 21) == (len(prompt) - 31 if turn else 0)
        prompt = prompt + continuation(prompt, 21) + text(turn + 2, 30)


@pytest.mark.parametrize("length", range(60, 76))
def test_a_turn_that_drops_the_reasoning_starts_before_the_last_prompts_opening(length):
    engine, history = hybrid(), text(1, length)
    cached(engine, history + text(2, 8), 40)
    assert cached(engine, history + text(3, 50)) == length // 16 * 16


def test_short_turns_that_each_use_up_a_tail_still_leave_a_snapshot():
    engine, prompt = hybrid(), text(1, 40)
    for turn in range(12):
        cached(engine, last := prompt, 9)
        prompt = prompt + continuation(prompt, 9) + text(turn + 2, 18)
    assert cached(engine, last) > len(last) - 64


def test_the_second_conversation_with_a_system_prompt_starts_at_its_end():
    engine, system = hybrid(), [*text(1, 100), END]
    assert cached(engine, [*system, *text(2, 70), END, 7]) == 0
    assert cached(engine, [*system, *text(3, 70), END, 7]) == 96
    assert cached(engine, [*system, *text(3, 70), END, 7], scope=b"another caller's") == 0


def test_any_other_shared_prefix_gets_a_snapshot_when_it_is_seen_again():
    engine, shared = hybrid(), text(1, 100)
    assert [cached(engine, shared + text(n, 70)) for n in (2, 3, 4)] == [0, 0, 96]


def test_another_question_after_a_long_document_starts_near_its_end():
    engine, document = hybrid(), text(1, 900)
    cached(engine, document + text(2, 100))
    assert cached(engine, document + text(3, 100)) == 736


def test_a_long_prompt_takes_few_snapshots_and_a_short_one_none():
    def positions(length):
        return snapshot_positions(text(1, length), length - 1, 0, 0, ())

    assert positions(39) == []
    assert len(positions(200_000)) == 4


def test_samples_that_start_in_one_step_read_their_prompt_once():
    rows = sent_by("a", *(greedy(text(1, 200), 2) for _ in range(4)), together=True)
    drain(engine := hybrid(step_tokens=256), *rows)
    assert [end - start for _, start, end in engine.scheduler.plans[0]] == [200, 8, 8, 8]


def test_texts_scored_after_one_context_read_it_once():
    engine, context = hybrid(), text(1, 100)
    rows = [scored(context + text(n, 40), score_from=100) for n in (2, 3, 4)]
    drain(engine, *rows)
    assert [row.cached_tokens for row in rows] == [0, 96, 96]


def test_snapshots_lie_in_the_pool_and_give_way_to_running_rows():
    engine = hybrid(blocks=4 * STATE + 8)
    pool = engine.scheduler.blocks
    cached(engine, text(1, 60))
    assert pool.unused == 2 * STATE + 4  # A snapshot, the last state, and their keys.
    cached(engine, text(2, 16 * (8 + 2 * STATE) - 1))
    assert cached(engine, text(1, 60)) == 0
    assert pool.available == pool.size


def test_a_snapshot_that_has_lost_a_block_is_not_used():
    engine = hybrid()
    drain(engine, row := greedy(text(1, 60), 1))
    sequence, pool = row.sequences[0], engine.scheduler.blocks
    pool.release(pool.take_found(sequence.state.keys(sequence._digest(48))[1:2]))
    assert cached(engine, text(1, 60)) == 0


def test_a_preempted_row_goes_on_from_its_state_if_that_is_still_there():
    engine = hybrid(row := greedy(text(1, 20), 40))
    for _ in range(30):
        engine.step()
    engine.scheduler._residency._preempt(row)
    drain(engine)
    assert engine.runner.computed == 59
    assert row.sequences[0].tokens[20:] == continuation(text(1, 20), 40)


def test_a_search_needs_two_states_for_each_beam():
    row = beams(text(1, 10), 6, 3)
    blocks = 3 * (1 + 2 * STATE)
    assert hybrid().scheduler.peak_blocks(row) == blocks
    events = drain(hybrid(blocks=blocks), row)
    assert answer(events, row) == answer(
        drain(fake_engine(), plain := beams(text(1, 10), 6, 3)), plain
    )
