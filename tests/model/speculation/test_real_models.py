"""Tiny real models give the same bits whatever is drafted."""

import pytest

from tests.support import tiny
from tests.support.engines import Bench, random_prompts
from tests.support.formats import END, PERSON, matcher, tiny_matchers
from tests.support.rows import answer, beams, drain, greedy, sampled, scored, updates
from tests.support.simulation import Machine
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.runners.paged import PagedRunner
from tokenloom_model.scheduling.queries import SamplingParams
from tokenloom_model.scheduling.rows import Failure, Prompt

MATCHERS = tiny_matchers(tiny.byte_level_tokenizer())
PROMPTS = random_prompts([5, 20, 15], tiny.VOCAB_SIZE)
FREE_DRAFTS = (lambda tokens: 1.0, lambda tokens: 1e-4)
MODELS = {"llama": {}, "gpt2": {}, "gpt_oss": tiny.GPT_OSS, "gemma4_text": tiny.GEMMA4_SHARED}
MODELS["qwen3_5_moe_text"] = tiny.QWEN35_MOE | {"head_dim": 256}  # A state takes one block.


@pytest.fixture(scope="module", params=MODELS)
def benches(request, tmp_path_factory):
    """A model, and one that is much like it."""
    folders = [tmp_path_factory.mktemp("model") for _ in range(2)]
    for folder, noise in zip(folders, (0.15, 0.14), strict=True):
        tiny.save_model(folder, request.param, noise=noise, **MODELS[request.param])
    return [Bench(folder, threads=1) for folder in folders]


def drafting(bench, drafter=None, blocks=64, **limits):
    layout = bench.model.layout
    blocks = blocks * len(layout.groups) + blocks // 2 * layout.state_blocks
    runner = PagedRunner(bench.model, bench.ops, blocks)
    size = 64 * len(layout.groups) + 32 * layout.state_blocks
    small = (PagedRunner(drafter.model, drafter.ops, size), (size, 256)) if drafter else ()
    return Machine().engine(
        runner, *small, pool=BlockPool(blocks), seconds=FREE_DRAFTS, layout=layout, **limits
    )


def ruled(prompt, draw, generated=(), **rules):
    return SingleRow(Prompt(prompt), Rules(40, **rules), draw, generated)


def unconstrained_rows():
    stops = frozenset(range(0, tiny.VOCAB_SIZE, 9))
    return [
        greedy(PROMPTS[0], 40),
        greedy(PROMPTS[1] * 2, 30, alternatives=3),
        sampled(PROMPTS[2], 40, temperature=0.8, top_k=5, seed=3),
        sampled(PROMPTS[2], 40, temperature=1.0, top_p=0.9, min_p=0.02, seed=3, sequence_index=1),
        ruled(PROMPTS[0], SamplingParams(), repetition_penalty=1.2, presence_penalty=0.3),
        ruled(
            PROMPTS[1], SamplingParams(0.5, seed=1), frequency_penalty=-0.4, no_repeat_ngram_size=3
        ),
        ruled(PROMPTS[1], SamplingParams(1.0, seed=2), stop_tokens=stops, min_new_tokens=13),
        ruled(
            PROMPTS[2],
            SamplingParams(),
            logit_bias={token: token % 5 - 2.5 for token in range(300)},
        ),
        scored(PROMPTS[1], 3, 10),
    ]


def constrained_rows():
    return [
        ruled(PROMPTS[0], draw, end_tokens=frozenset([END]), constraint=matcher(MATCHERS, each))
        for each in (PERSON, r"(ab){9}[a-z ]{5,9}")
        for draw in (SamplingParams(), SamplingParams(1.0, seed=5))
    ]


def every_kind_of_row():
    return [*unconstrained_rows(), beams(PROMPTS[0], 8, 2), *constrained_rows()]


def answers(engine, rows):
    events = drain(engine, *rows)
    return [answer(events, row) for row in rows]


@pytest.fixture(scope="module")
def undrafted(benches):
    return answers(benches[0].engine(), every_kind_of_row())


@pytest.mark.parametrize("limits", [{}, {"blocks": 9, "step_tokens": 19}])
@pytest.mark.parametrize("drafter", [None, 0, 1], ids=["lookup", "itself", "another"])
def test_every_kind_of_row_keeps_its_bits(benches, undrafted, drafter, limits):
    engine = drafting(benches[0], None if drafter is None else benches[drafter], **limits)
    assert answers(engine, every_kind_of_row()) == undrafted
    counts = engine.speculator.counts
    assert counts.accepted
    assert (counts.accepted == counts.tokens) == (drafter == 0 and not limits)
    assert engine.scheduler.preemptions or not limits


def test_drafts_are_drawn_by_the_rows_own_noise_and_rules(benches):
    for row in (*unconstrained_rows(), *constrained_rows()):
        drain(engine := drafting(benches[0], benches[0]), row)
        assert engine.speculator.counts.accepted > 0.8 * engine.speculator.counts.tokens


def test_a_retry_goes_on_from_any_token(benches):
    drain(
        benches[0].engine(), whole := ruled(PROMPTS[0], SamplingParams(1.0), presence_penalty=0.5)
    )
    generated = whole.sequences[0].tokens[len(PROMPTS[0]) :]
    engine = drafting(*benches)
    for count in range(0, 40, 3):
        row = ruled(PROMPTS[0], SamplingParams(1.0), generated[:count], presence_penalty=0.5)
        for update in updates(drain(engine, row)):
            tokens = [choice.token for choice in update.choices]
            assert tokens == generated[update.position : update.position + len(tokens)]
        assert row.sequences[0].tokens == whole.sequences[0].tokens


class GivingUp:
    """A constraint that allows anything, until it is asked about a text of `length` tokens."""

    problem = None

    def __init__(self, length):
        self.length, self.shown = length, []

    def fork(self):
        return GivingUp(99)

    def merged(self, generated):
        return ()

    def expect(self, generated):
        self.shown.append(generated)

    def mask(self, generated):
        self.expect(generated)
        self.problem = self.problem or ("too complex" if len(generated) >= self.length else None)
        return (b"\0" if self.problem else b"\xff") * 52


def test_a_constraint_never_sees_a_wrong_guess(benches):
    row = greedy(PROMPTS[0], 60, constraint=(constraint := GivingUp(99)))
    drain(engine := drafting(*benches), row)
    assert engine.speculator.counts.accepted < engine.speculator.counts.tokens
    generated = row.sequences[0].tokens[len(PROMPTS[0]) :]
    assert all(shown == generated[: len(shown)] for shown in constraint.shown)


def test_a_failure_inside_a_draft_comes_after_the_same_tokens(benches):
    def outcome(engine):
        events = drain(engine, greedy(PROMPTS[0], 30, constraint=GivingUp(5)))
        assert isinstance(events[-1], Failure)
        return [choice for each in updates(events) for choice in each.choices], events[-1].message

    assert outcome(engine := drafting(benches[0], benches[0])) == outcome(benches[0].engine())
    assert engine.speculator.counts.accepted == 3
