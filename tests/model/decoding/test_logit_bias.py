import math

import pytest
import torch

from tests.support import tiny
from tests.support.engines import random_prompts
from tests.support.rows import answer, drain
from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.matching import Matcher
from tokenloom.v1 import worker_pb2
from tokenloom_model import startup
from tokenloom_model.serving import wire
from tokenloom_model.settings import WorkerSettings

(PROMPT,) = random_prompts([9], tiny.VOCAB_SIZE)
BIAS = {token: (token % 7 - 3) * 0.75 for token in range(3, tiny.VOCAB_SIZE)}
WAYS = {
    "greedy": {},
    "sampled": {"sampling": {"temperature": 0.7, "top_k": 3, "top_p": 0.9, "seed": 4}},
    "beams": {"beams": {"width": 2, "returned": 1, "length_penalty": 1}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def reference(folder):
    return tiny.save_model(folder)


@pytest.fixture(scope="module")
def model(folder, reference):
    return startup.load("tiny", folder, WorkerSettings(threads=1))


def row_of(model, bias, constraint=None, **fields):
    message = worker_pb2.Row(max_new_tokens=8, repetition_penalty=1, logit_bias=bias, **fields)
    return wire.read_row(message, PROMPT, model, constraint)


def choices(model, row):
    return answer(drain(model.engine, row), row)[0][0]


def tokens(model, row):
    return [choice.token for choice in choices(model, row)]


def test_the_worker_says_that_it_applies_a_bias(model):
    assert "logit_bias" in wire.hello(model).features


@pytest.mark.parametrize("way", ["greedy", "beams"])
def test_a_bias_picks_the_tokens_that_transformers_picks(model, reference, way):
    expected = reference.generate(
        torch.tensor([PROMPT]),
        max_new_tokens=8,
        num_beams=2 if way == "beams" else 1,
        sequence_bias=[[[token], bias] for token, bias in BIAS.items()],
        eos_token_id=None,
    )[0, len(PROMPT) :].tolist()
    assert tokens(model, row_of(model, BIAS, **WAYS[way])) == expected
    assert tokens(model, row_of(model, {}, **WAYS[way])) != expected


@pytest.mark.parametrize("way", WAYS)
def test_a_bias_outweighs_filters_and_penalties_but_is_not_reported(model, reference, way):
    row = row_of(model, {77: 100}, alternatives=0, frequency_penalty=0.5, **WAYS[way])
    picked = choices(model, row)
    assert [choice.token for choice in picked] == [77] * 8
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPT + [77] * 7])).logits[0, len(PROMPT) - 1 :]
    own = logits.log_softmax(1)[:, 77].tolist()
    assert [choice.logprob.value for choice in picked] == pytest.approx(own, abs=1e-4)


def test_a_bias_chooses_only_among_what_a_format_allows(model):
    a, b, z = map(tiny.byte_level_tokenizer().token_to_id, "abz")
    for favoured in (a, b):
        (matcher := Matcher(model.matchers, "start: /[ab]{8}/")).prepare()
        row = row_of(model, {z: 100, favoured: 50}, matcher)
        assert tokens(model, row) == [favoured] * 8


def test_rows_with_and_without_a_bias_answer_in_a_crowd_as_they_do_alone(model):
    def rows():
        return [
            row_of(model, bias, alternatives=2, **way)
            for way in WAYS.values()
            for bias in ({}, BIAS)
        ]

    events = drain(model.engine, *(crowd := rows()))
    assert [answer(events, row)[0][0] for row in crowd] == [choices(model, row) for row in rows()]


@pytest.mark.parametrize(
    ("bias", "words"),
    [
        ({tiny.VOCAB_SIZE: 1}, "outside the model's vocabulary"),
        ({5: 100.5}, "logit_bias 100.5 for token 5"),
        ({5: -math.inf}, "logit_bias -inf"),
        ({5: math.nan}, "logit_bias nan"),
    ],
)
def test_a_bias_out_of_bounds_is_refused(model, bias, words):
    with pytest.raises(RequestError, match=words):
        row_of(model, bias)
