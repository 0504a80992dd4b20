"""Planning a step while the one before runs changes no bit of any answer."""

import random

import pytest

from tests.support import tiny
from tests.support.engines import Bench, random_prompts
from tests.support.fake_runner import continuation, fake_engine
from tests.support.formats import END, matcher, tiny_matchers
from tests.support.overlapping import Overlapping
from tests.support.rows import answer, beams, drain, greedy, sampled, scored, updates
from tokenloom_model.cache.pool import BLOCK_SIZE

MATCHERS = tiny_matchers(tiny.byte_level_tokenizer())
FAMILIES = {"llama": {}, "phi3": tiny.phi3(original=32), "gemma3_text": tiny.GEMMA3}
FAMILIES["qwen3_5_text"] = tiny.QWEN35


def traffic(seed):
    """Each row, the step at which it comes, and that at which it is cancelled, if any."""
    chance = random.Random(seed)
    prompts = random_prompts([chance.randint(1, 40) for _ in range(8)], tiny.VOCAB_SIZE, seed)
    penalties = {"repetition_penalty": 1.4, "presence_penalty": 0.3, "frequency_penalty": 0.5}
    stops = frozenset(range(seed, tiny.VOCAB_SIZE, 9))
    rows = [
        greedy(prompts[0], 30, alternatives=1, logit_bias={7: 2.0}, **penalties),
        greedy(prompts[0], 30, stop_tokens=stops, min_new_tokens=3, alternatives=0),
        greedy(prompts[1], 30, stops, no_repeat_ngram_size=2, **penalties),
        greedy(prompts[2], 30, [END], constraint=matcher(MATCHERS, "[a-f]{4,19}"), alternatives=0),
        greedy(prompts[3], 30, [END], constraint=matcher(MATCHERS, {"type": "boolean"})),
        *(sampled(prompts[4], 25, temperature=1.0, seed=n, top_p=0.9) for n in range(3)),
        beams(prompts[5], 5, 2, stops, alternatives=0),
        scored(prompts[6], new_tokens=4),
    ]
    comings = [chance.randrange(20) for _ in rows]
    return [
        (row, at, at + chance.randrange(1, 20) if chance.random() < 0.25 else None)
        for row, at in zip(rows, comings, strict=True)
    ]


def run(engine, rows):
    events, step = [], 0
    while step < 20 or not engine.idle:
        for row, coming, cancel in rows:
            if step == coming:
                engine.scheduler.add(row)
            if step == cancel:
                engine.scheduler.remove(row)
        events += engine.step()
        step += 1
    assert engine.scheduler.blocks.available == engine.scheduler.blocks.size
    return [answer(events, row) for row, _, _ in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_under_cancels_stops_preemption_and_formats(tmp_path, family):
    tiny.save_model(tmp_path, family, **FAMILIES[family])
    bench, preemptions, placeholders, cancelled = Bench(tmp_path), 0, 0, 0
    for seed in range(6):
        plain = run(bench.engine(), [(row, coming, None) for row, coming, _ in traffic(seed)])
        engine = bench.engine(blocks=7 + seed, step_tokens=9 + 7 * seed, states=4)
        engine.runner = Overlapping(engine.runner)
        overlapped = run(engine, rows := traffic(seed))
        for (row, _, cancel), ours, whole in zip(rows, overlapped, plain, strict=True):
            if cancel is None or row.finished:
                assert ours == whole
            elif choices := ours[0].get(0):
                assert choices == whole[0][0][: len(choices)]
                cancelled += 1
        preemptions += engine.scheduler.preemptions
        placeholders += engine.runner.placeholders
    assert min(preemptions, placeholders, cancelled) > 0


def test_every_step_of_a_stream_is_planned_before_its_token_is_known():
    engine = fake_engine(greedy([1], 40), greedy([2], 40, repetition_penalty=2), overlaps=True)
    drain(engine)
    assert (engine.runner.placeholders, engine.runner.inner.computed) == (2 * 39, 2 * 40)


@pytest.mark.parametrize("length", [BLOCK_SIZE + 4, 2 * BLOCK_SIZE - 1, 2 * BLOCK_SIZE])
def test_the_step_after_an_end_token_says_nothing_and_serves_the_next_turn(length):
    prompt = [3] * (length - 2)
    expected, engine = continuation(prompt, 2), fake_engine(overlaps=True)
    events = updates(drain(engine, greedy(prompt, 9, expected[-1:])))
    assert [event.choices[0].token for event in events] == expected
    drain(engine, turn := greedy([*prompt, *expected, 1], 1))
    assert turn.cached_tokens == length
