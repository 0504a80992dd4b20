"""Random requests, and what transformers answers to each alone."""

import asyncio
import random

import pytest
import torch
import transformers

from tests.support import tiny
from tokenloom_model.backends.reference_sampling import gumbel_noise
from tokenloom_model.scheduling.queries import SamplingParams

END_TOKENS = list(range(2, tiny.VOCAB_SIZE, 20))  # Many, so that outputs often end early.
CLOSE = {"abs": 5e-4, "rel": 1e-4}


class Penalties(transformers.LogitsProcessor):
    """Presence and frequency penalties, which transformers lacks."""

    def __init__(self, start, presence, frequency):
        self.start, self.presence, self.frequency = start, presence, frequency

    def __call__(self, ids, scores):
        new = ids[:, self.start :]
        counts = torch.zeros_like(scores).scatter_add(1, new, torch.ones_like(new).float())
        return scores - counts * self.frequency - (counts > 0) * self.presence


class GumbelPick(transformers.LogitsProcessor):
    """Applies transformers' filters and then our noise, so that greedy search makes our draw."""

    def __init__(self, settings, index):
        self.draw = SamplingParams(seed=settings["seed"], sequence_index=index)
        self.warpers = transformers.LogitsProcessorList(
            warper(settings[name])
            for name, warper in [
                ("temperature", transformers.TemperatureLogitsWarper),
                ("top_k", transformers.TopKLogitsWarper),
                ("top_p", transformers.TopPLogitsWarper),
                ("min_p", transformers.MinPLogitsWarper),
            ]
            if name in settings
        )

    def __call__(self, ids, scores):
        noise = gumbel_noise(self.draw._replace(position=ids.shape[1]), scores.shape[1])
        return self.warpers(ids, scores) + noise


def random_request(chance, kind):
    def some(**options):
        return {name: chance.choice(v) for name, v in options.items() if chance.random() < 0.45}

    prompt = [chance.randrange(3, 30) for _ in range(chance.randint(1, 36))]
    settings = {"max_new_tokens": chance.randint(6, 24), "logprobs": 2}
    settings |= some(
        min_new_tokens=[1, 5],
        repetition_penalty=[0.7, 1.3, 2.0],
        no_repeat_ngram_size=[1, 2, 3],
        presence_penalty=[-1.0, 0.8],
        frequency_penalty=[-0.3, 0.5],
        stop_token_ids=[list(range(5, 400, 33))],
    )
    if kind == "beams":
        settings["num_beams"] = chance.randint(2, 6)
        settings |= some(
            num_sequences=[2], length_penalty=[-1.0, 0.0, 0.6, 2.0], early_stopping=[True]
        )
    elif kind == "sampling":
        settings["seed"] = chance.choice([0, chance.getrandbits(64)])
        settings |= some(
            temperature=[0.4, 1.7], top_k=[2, 40], top_p=[0.5, 0.9], min_p=[0.1], num_sequences=[3]
        )
    return prompt, settings


def expected_outputs(model, prompt, settings):
    """Each output's tokens and, for beams, its score."""
    ends = END_TOKENS + settings.get("stop_token_ids", [])
    shared = {"max_new_tokens", "min_new_tokens", "repetition_penalty", "no_repeat_ngram_size"}
    shared |= {"num_beams", "length_penalty", "early_stopping"}
    penalties = (settings.get(f"{name}_penalty", 0) for name in ("presence", "frequency"))
    processors = [Penalties(len(prompt), *penalties)]

    def generate(processors, count):
        out = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            **{name: settings[name] for name in shared & settings.keys()},
            logits_processor=transformers.LogitsProcessorList(processors),
            num_return_sequences=count,
            eos_token_id=ends,
            output_scores=True,
            return_dict_in_generate=True,
        )
        scores = out.sequences_scores.tolist() if "num_beams" in settings else [None]
        for row, score in zip(out.sequences[:, len(prompt) :].tolist(), scores, strict=True):
            yield (
                row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)],
                score,
            )

    count = settings.get("num_sequences", 1)
    if "seed" not in settings:
        return list(generate(processors, count))
    return [next(generate([*processors, GumbelPick(settings, i)], 1)) for i in range(count)]


def logprobs_after(model, tokens, start):
    """[len(tokens) - start, vocab]: what the model thought of each token from `start` on."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, start - 1 : -1].log_softmax(-1)


def assert_scored(got, table, tokens):
    assert got.logprobs == pytest.approx(table[range(len(tokens)), tokens].tolist(), **CLOSE)
    for alternatives, row in zip(got.alternatives, table, strict=True):
        best = row.topk(2)
        assert list(alternatives) == best.indices.tolist()
        assert list(alternatives.values()) == pytest.approx(best.values.tolist(), **CLOSE)


async def assert_random_requests_agree(client, model, seed, rounds):
    chance = random.Random(seed)
    requests = [random_request(chance, kind) for kind in ("greedy", "sampling", "beams") * rounds]
    answers = await asyncio.gather(*(client.generate(p, **settings) for p, settings in requests))
    for (prompt, settings), answer in zip(requests, answers, strict=True):
        expected = expected_outputs(model, prompt, settings)
        assert answer.seed == settings.get("seed")
        for output, (tokens, score) in zip(answer.outputs, expected, strict=True):
            assert output.token_ids == tokens, settings
            assert output.score == (None if score is None else pytest.approx(score, **CLOSE))
            assert_scored(output, logprobs_after(model, prompt + tokens, len(prompt)), tokens)
    assert {o.finish_reason for a in answers for o in a.outputs} == {"length", "eos", "stop"}
