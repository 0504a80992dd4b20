"""Draws follow the distribution that transformers' filters leave, and never change."""

import pytest
import torch
import transformers

from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.reference_sampling import philox
from tokenloom_model.scheduling.queries import SamplingParams

DRAWS = 40_000
LOGITS = torch.randn(40, generator=torch.Generator().manual_seed(1)) * 1.5
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.fixture(scope="module")
def ops():
    return open_backend("auto", 2)


def distribution(settings):
    scores = LOGITS[None]
    for name, warper in WARPERS.items():
        scores = warper(settings[name])(None, scores) if name in settings else scores
    return scores[0].double().softmax(0)


def p_value(counts, expected):
    """Of the chi-squared test."""
    statistic = ((counts - expected) ** 2 / expected).sum()
    return float(torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), statistic / 2))


def draw(ops, settings, varying, **fixed):
    draws = [SamplingParams(**settings, **fixed, **{varying: n}) for n in range(DRAWS)]
    return ops.sample(LOGITS.repeat(DRAWS, 1), draws).long()


@pytest.mark.parametrize("varying", ["seed", "sequence_index", "position"])
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.7, "top_k": 6},
        {"temperature": 2.0, "top_p": 0.6},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(ops, settings, varying):
    counts = draw(ops, settings, varying).bincount(minlength=len(LOGITS))
    expected = distribution(settings) * DRAWS
    assert torch.equal(counts > 0, expected > 0)
    assert p_value(counts[expected > 0], expected[expected > 0]) > 1e-3


def test_that_test_would_notice_a_temperature_five_percent_off(ops):
    counts = draw(ops, {"temperature": 1.05}, "seed").bincount(minlength=len(LOGITS))
    assert p_value(counts, distribution({"temperature": 1.0}) * DRAWS) < 1e-6


def test_two_samples_of_one_seed_are_independent(ops):
    settings = {"temperature": 1.0, "top_k": 4}
    first, second = (draw(ops, settings, "seed", sequence_index=index) for index in (0, 1))
    counts = (first * len(LOGITS) + second).bincount(minlength=len(LOGITS) ** 2)
    expected = torch.outer(distribution(settings), distribution(settings)).flatten() * DRAWS
    assert p_value(counts[expected > 0], expected[expected > 0]) > 1e-3


def test_philox_gives_its_published_answers():
    assert philox(torch.zeros(1, 4).long(), 0).tolist() == [
        [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ]
    assert philox(torch.full((1, 4), 2**32 - 1), 2**64 - 1).tolist() == [
        [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    ]


def test_the_tokens_of_a_seed_are_frozen(ops):
    """Users keep seeds. If this fails, the change is wrong and the list is right."""
    draws = [
        SamplingParams(1.0, seed=s, sequence_index=i, position=p)
        for s in (0, 2**63 + 5)
        for i in (0, 1)
        for p in (1, 9)
    ]
    assert ops.sample(torch.zeros(8, 50_257), draws).tolist() == [
        4505,
        49843,
        19843,
        24327,
        26746,
        3859,
        10926,
        17060,
    ]
