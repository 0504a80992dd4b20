"""The screened head against the whole one, on weights and inputs chosen to fool the estimates."""

import pytest
import torch

from tests.support.engines import NATIVE
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.scheduling.queries import SamplingParams

VOCABULARY, WIDTH = 3001, 150


@pytest.fixture(params=NATIVE)
def ops(request):
    torch.manual_seed(0)
    return open_backend(request.param, 2)


def screened(ops, weight):
    layer = ops.prepare_linear([weight])
    ops.prepare_head(layer)
    return layer


def check(ops, layer, x, best):
    """Returns the share of the logits that were computed in full."""
    whole, result = ops.linear(x, layer), ops.head(x, layer, [best] * len(x))
    bar = whole.topk(min(best, whole.shape[1])).values[:, -1:]
    assert torch.equal(result >= bar, whole >= bar)
    assert torch.equal(result[whole >= bar], whole[whole >= bar])
    return (result == whole).float().mean()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_best_are_exact_and_most_of_the_rest_is_skipped(ops, dtype):
    layer = screened(ops, torch.randn(VOCABULARY, WIDTH).to(dtype).float())
    x = torch.randn(20, WIDTH)
    assert check(ops, layer, x, 1) < 0.1
    assert check(ops, layer, x, 10) < 0.3
    assert check(ops, layer, x, VOCABULARY + 1) == 1


@pytest.mark.parametrize("scale", [1e-42, 1e-25, 1e-5, 1, 1e15, 1e30])
def test_near_ties_and_outliers_at_any_scale(ops, scale):
    weight = torch.randn(5, WIDTH)[torch.arange(VOCABULARY) % 5]
    weight += torch.randn(VOCABULARY, WIDTH) * torch.logspace(-8, -2, VOCABULARY)[:, None]
    weight[:, 3] = 40
    x = torch.randn(30, WIDTH)
    x[::2, 3], x[::3, 9] = 1e4, -1e3
    for best in (1, 50):
        check(ops, screened(ops, weight), x * scale, best)


def test_an_input_along_a_tokens_rounding_error_meets_the_bound(ops):
    """It is underestimated by all that the bound allows, and a rival is overestimated."""
    weight = torch.randn(VOCABULARY, WIDTH)
    int8 = open_backend("auto", 1, "int8")
    rounded, _ = int8.prepare_linear([weight]).dense()
    layer, pairs = screened(ops, weight), torch.arange(200).view(100, 2) * 15
    rows = []
    for first, second in pairs:
        apart = weight[first] - weight[second]
        x = (weight[first] + weight[second]) + 150 * (apart - rounded[first] + rounded[second])
        rows.append(x - apart * (x @ apart - 1e-3) / (apart @ apart))  # The first just wins.
    x = torch.stack(rows)
    estimates = int8.linear(x, int8.prepare_linear([weight]))
    assert (estimates.argmax(1) != ops.linear(x, layer).argmax(1)).sum() > 80
    check(ops, layer, x, 1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("where", ["input", "weight"])
def test_a_broken_row_is_still_seen_as_broken(ops, value, where):
    weight, x = torch.randn(VOCABULARY, WIDTH), torch.randn(4, WIDTH) * 10
    (x if where == "input" else weight)[2, 5] = value
    layer, draws = screened(ops, weight), [SamplingParams()] * 4
    expected = ops.sample(ops.linear(x, layer), draws)
    assert -1 in expected
    assert torch.equal(ops.sample(ops.head(x, layer, [1] * 4), draws), expected)


def test_it_can_be_switched_off():
    ops = open_backend("auto", 1, screen=False)
    assert check(ops, screened(ops, torch.randn(VOCABULARY, WIDTH)), torch.randn(2, WIDTH), 1) == 1
