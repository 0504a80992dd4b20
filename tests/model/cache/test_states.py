"""Recurrent states on the fake runner, which checks each state that a step reads."""

from itertools import pairwise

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


def test_a_preempted_row_goes_on_from_its_prompts_snapshot_if_that_is_still_there():
    engine = hybrid(row := greedy(text(1, 100), 40), step_tokens=256)
    for _ in range(30):
        engine.step()
    engine.scheduler._residency._preempt(row)
    drain(engine)
    assert engine.scheduler.plans[30] == [(row, 80, 130)]
    assert row.sequences[0].tokens[100:] == continuation(text(1, 100), 40)


def test_snapshots_give_way_before_any_row_is_preempted():
    first, second = greedy(text(1, 100), 200), greedy(text(2, 100), 200)
    drain(engine := hybrid(first, second, blocks=34 + 3 * STATE, step_tokens=256))
    starts = [start for plan in engine.scheduler.plans for row, start, _ in plan if row is second]
    assert engine.scheduler.preemptions == 1
    assert [start for last, start in pairwise(starts) if start < last] == [0]
    assert second.sequences[0].tokens[100:] == continuation(text(2, 100), 200)


def test_a_full_cache_gives_up_the_end_of_a_conversation_first():
    engine, prompt = hybrid(blocks=120, step_tokens=512), text(1, 1600)
    cached(engine, prompt, 5)
    cached(engine, text(5, 239))
    assert cached(engine, prompt + text(7, 30)) == 1328


def test_conversations_share_the_blocks_of_a_long_system_prompt():
    system = [*text(1, 1600), END]
    rows = [greedy([*system, *text(n, 20), END, 7], 50) for n in range(3, 9)]
    drain(engine := hybrid(blocks=190, step_tokens=512), *rows)
    assert max(map(len, engine.scheduler.plans)) == 6


def test_a_row_with_no_snapshot_to_start_from_still_shares_the_keys():
    engine, shared = hybrid(step_tokens=40), text(1, 400)
    engine.scheduler.add(first := greedy(shared + text(2, 100), 50))
    while not first.decoding:
        engine.step()
    engine.scheduler.add(second := greedy(shared + text(3, 100), 50))
    while not second.decoding:
        engine.step()
    assert second.cached_tokens == 0
    assert second.sequences[0].blocks[:25] == first.sequences[0].blocks[:25]
    drain(engine)
    assert second.sequences[0].tokens[500:] == continuation(shared + text(3, 100), 50)


def test_a_search_needs_its_prompt_once_and_two_states_for_each_beam():
    row, plain = (beams(text(1, 330), 6, 3) for _ in range(2))
    blocks = 20 + 3 * (1 + 2 * STATE)
    assert hybrid().scheduler.peak_blocks(row) == blocks
    engine = hybrid(row, blocks=blocks)
    events = [event for _ in range(8) for event in engine.step()]
    engine.scheduler._residency._preempt(row)
    events += drain(engine)
    assert answer(events, row) == answer(drain(fake_engine(), plain), plain)
