"""Constrained rows in an engine, beside free ones."""

import pytest
import torch

from tests.support import tiny
from tests.support.engines import Bench, random_prompts
from tests.support.formats import END, PERSON, matcher, tiny_matchers
from tests.support.rows import answer, beams, drain, greedy, sampled
from tokenloom.runtime.matching import allows
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.scheduling.queries import SamplingParams
from tokenloom_model.scheduling.rows import Failure, Prompt

MATCHERS = tiny_matchers(tiny.byte_level_tokenizer())
PROMPTS = random_prompts([5, 20, 9], tiny.VOCAB_SIZE)


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = tiny.save_model(folder)
    return Bench(folder, threads=1), model


def constrained(prompt, format, seed=0, generated=()):
    rules = Rules(
        50,
        end_tokens=frozenset([END]),
        repetition_penalty=1.3,
        frequency_penalty=0.5,
        alternatives=2,
        constraint=matcher(MATCHERS, format),
    )
    return SingleRow(Prompt(prompt), rules, SamplingParams(1.0, top_p=0.9, seed=seed), generated)


def answers(engine, rows):
    events = drain(engine, *rows)
    return [answer(events, row) for row in rows]


def test_answers_keep_their_bits_in_company_and_through_preemption(loaded):
    def rows():
        return [
            *(constrained(prompt, PERSON, seed) for seed, prompt in enumerate(PROMPTS)),
            sampled(PROMPTS[0], 30, temperature=1.0),
            beams(PROMPTS[1], 12, 3, [END], constraint=matcher(MATCHERS, r"(\d+ )+")),
            constrained(PROMPTS[2], r"[a-z ]{40,}"),
        ]

    bench, _ = loaded
    alone = [answers(bench.engine(), [row])[0] for row in rows()]
    assert answers(bench.engine(blocks=9, step_tokens=7), rows()) == alone
    assert bench.scheduler.preemptions


def test_a_retry_goes_on_from_any_token(loaded):
    bench, _ = loaded
    drain(bench.engine(), whole := constrained(PROMPTS[0], PERSON))
    tokens = whole.sequences[0].tokens[len(PROMPTS[0]) :]
    retries = [constrained(PROMPTS[0], PERSON, generated=tokens[:n]) for n in range(len(tokens))]
    drain(bench.engine(), *retries)
    assert all(row.sequences[0].tokens == whole.sequences[0].tokens for row in retries)


@pytest.mark.parametrize("width", [1, 3])
def test_greedy_and_beams_agree_with_transformers_given_the_same_masks(loaded, width):
    (bench, model), prompt, regex = loaded, PROMPTS[0], r"[a-f]{2,4}-\d{1,3}"
    guide, rules = matcher(MATCHERS, regex), {"constraint": matcher(MATCHERS, regex)}

    def allowed(_, ids):
        mask = guide.mask(ids[len(prompt) :].tolist())
        return [token for token in range(tiny.VOCAB_SIZE) if allows(mask, token)] or [END]

    expected = model.generate(
        torch.tensor([prompt]), max_new_tokens=12, num_beams=width, prefix_allowed_tokens_fn=allowed
    )
    row = beams(prompt, 12, 3, [END], **rules) if width > 1 else greedy(prompt, 12, [END], **rules)
    ((outputs, _, _),) = answers(bench.engine(), [row])
    assert [choice.token for choice in outputs[0]] == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize("width", [1, 2])
def test_a_dead_end_fails_its_own_row_only(loaded, width):
    too_few = {"type": "array", "minItems": 2, "items": {"const": 1}, "uniqueItems": True}
    rules = {"constraint": matcher(MATCHERS, too_few)}
    stuck = beams([5], 9, 2, [END], **rules) if width > 1 else greedy([5], 9, [END], **rules)
    events = drain(loaded[0].engine(), stuck, other := constrained(PROMPTS[0], PERSON))
    (failure,) = [event for event in events if isinstance(event, Failure)]
    assert (failure.row, failure.invalid) == (stuck, True)
    assert "no text can complete it" in failure.message
    assert [answer(events, other)] == answers(loaded[0].engine(), [constrained(PROMPTS[0], PERSON)])
