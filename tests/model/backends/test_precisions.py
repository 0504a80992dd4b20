"""Weights in 16 and 8 bits: lossless where promised, close elsewhere, and alike on every build."""

from unittest import mock

import pytest
import torch

from tests.support.engines import NATIVE
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cpu.weights import Linear
from tokenloom_model.backends.devices import open_backend

SHAPES = [(1, 1), (77, 45), (300, 96)]
ROWS = [*range(1, 14), 40, 300]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def builds(precision):
    return [open_backend(name, threads, precision) for name in NATIVE for threads in (1, 3)]


def error(result, expected):
    return (result - expected).norm() / expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("inputs", "outputs"), SHAPES[1:])
def test_weights_that_fit_16_bits_are_held_so_and_give_the_bits_of_float32(dtype, inputs, outputs):
    weight = (torch.randn(outputs, inputs) * torch.logspace(-7, 1, inputs)).to(dtype).float()
    x, ids = torch.randn(max(ROWS), inputs), torch.arange(outputs, dtype=torch.int32)
    for ops in builds("float32"):
        small = ops.prepare_linear([weight])
        with mock.patch(
            "tokenloom_model.backends.cpu.layers.smallest_type", return_value=torch.float32
        ):
            large = ops.prepare_linear([weight])
        assert large.arrays["panels"].dtype == torch.float32
        assert small.arrays["panels"].dtype == dtype
        assert torch.equal(ops.embed(small, ids), weight)
        for rows in ROWS:
            assert torch.equal(ops.linear(x[:rows], small), ops.linear(x[:rows], large))


@pytest.mark.parametrize("odd_one", [1 + 2**-20, 1e-42, torch.inf, torch.nan])
def test_one_value_that_does_not_fit_keeps_a_layer_in_float32(odd_one):
    weight = torch.ones(3000, 200)
    weight[-1, -1] = odd_one
    assert open_backend("auto", 1).prepare_linear([weight]).arrays["panels"].dtype == torch.float32


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize(("inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("gated", [False, True])
def test_a_low_precision_is_close_and_exact_in_its_own_terms(precision, inputs, outputs, gated):
    weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    bias, x = torch.randn(len(weight)), torch.randn(max(ROWS), inputs)
    residual = torch.randn(len(x), outputs) / 100
    reference = open_backend("reference", 1)
    layer = reference.prepare_linear([weight], bias, gated)
    expected = reference.linear(x, layer, Activation.SILU, residual)
    by_family = {}
    for ops in builds(precision):
        layer = ops.prepare_linear([weight], bias, gated)
        whole = ops.linear(x, layer, Activation.SILU, residual)
        assert 0 < error(whole, expected) < 0.015 or outputs == 1
        assert torch.equal(whole, by_family.setdefault(ops.family, whole))
        for rows in ROWS:
            part = ops.linear(x[-rows:], layer, Activation.SILU, residual[-rows:])
            assert torch.equal(part, whole[-rows:])


def test_int8_keeps_a_huge_input_whose_weights_are_alike():
    weight, x = torch.randn(96, 256), torch.randn(9, 256)
    weight[:, 7], x[:, 7] = 0.5 + torch.randn(96) / 1000, 300
    ops = open_backend("auto", 2, "int8")
    result, expected = ops.linear(x, ops.prepare_linear([weight])), x @ weight.T
    assert error(result - 150, expected - 150) < 0.01


def test_int8_sums_do_not_overflow():
    weight = torch.ones(2, 4096) * torch.tensor([[1.0], [-1.0]])
    for ops in builds("int8"):
        result = ops.linear(torch.ones(1, 4096), ops.prepare_linear([weight]))
        torch.testing.assert_close(result, torch.tensor([[4096.0, -4096.0]]))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_in_int8(value):
    x = torch.randn(3, 50)
    x[1, 20], x[2] = value, 0
    for ops in builds("int8"):
        result = ops.linear(x, ops.prepare_linear([torch.randn(40, 50)]))
        assert result.isfinite().sum(1).tolist() == [40, 0, 40]
        assert not result[2].any()


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 0), ("bfloat16", 0.003), ("int8", 0.01)]
)
@pytest.mark.parametrize("gated", [False, True])
def test_a_layer_gives_its_weights_back(precision, tolerance, gated):
    weight, bias = torch.randn(74, 150), torch.randn(74)
    ops = open_backend("auto", 1, precision)
    layer = ops.prepare_linear([weight], bias, gated)
    dense, same_bias = layer.dense()
    assert error(dense, weight) <= tolerance
    assert torch.equal(same_bias, bias)
    if not gated:
        assert torch.equal(ops.embed(layer, torch.arange(74, dtype=torch.int32)), dense)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"scales": None}, "scales is missing"),
        ({"int8": None}, "centre is"),
        ({"bias": torch.zeros(40)}, "bias is"),
        ({"spread": torch.zeros(64, dtype=torch.float16)}, "spread is"),
        ({"panels": torch.zeros(2, 64, 32, dtype=torch.int32)}, "panels is"),
    ],
)
def test_arrays_of_another_layer_are_refused(change, words):
    arrays = open_backend("auto", 1, "int8").prepare_linear([torch.randn(40, 50)]).arrays | change
    with pytest.raises(ValueError, match=words):
        Linear(50, 40, False, {name: each for name, each in arrays.items() if each is not None})


def test_the_int8_draft_is_the_int8_layer():
    weight, x = torch.randn(40, 50), torch.randn(3, 50)
    ops, int8 = open_backend("auto", 1), open_backend("auto", 1, "int8")
    layer = ops.prepare_linear([weight])
    before = ops.linear(x, layer)
    ops.prepare_draft()
    with ops.drafting():
        assert torch.equal(ops.linear(x, layer), int8.linear(x, int8.prepare_linear([weight])))
    assert torch.equal(ops.linear(x, layer), before)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 8), (torch.bfloat16, 4)])
def test_the_draft_has_the_most_bits_that_add_under_30_percent(monkeypatch, dtype, bits):
    monkeypatch.setattr("tokenloom_model.backends.cpu.layers._RUNTIME_BYTES", 0)
    ops = open_backend("auto", 1)
    layer = ops.prepare_linear([torch.randn(64, 256).to(dtype).float()])
    ops.prepare_draft()
    assert ops.draft_bits == bits
    assert ("int8" in layer.arrays) == (bits == 8)
    assert ops.unrounded_bytes < 0.3 * layer.arrays["panels"].nbytes


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_rounded_weights_get_no_draft(precision):
    ops = open_backend("auto", 1, precision)
    layer = ops.prepare_linear([torch.randn(64, 256)])
    ops.prepare_draft()
    assert not ops.draft_bits
    assert layer.draft is None


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("gated", [False, True])
def test_rows_that_threads_divide_have_the_bits_of_rows_in_small_batches(precision, gated):
    """The inputs fill more than one long span, and the rows no whole number of tiles."""
    weight, bias, x = torch.randn(140, 900), torch.randn(140), torch.randn(607, 900)
    residual = torch.randn(len(x), 70 if gated else 140)
    for ops in builds(precision):
        layer = ops.prepare_linear([weight], bias, gated)
        parts = zip(x.split(47), residual.split(47), strict=True)
        apart = torch.cat([ops.linear(own, layer, Activation.GELU, more) for own, more in parts])
        assert torch.equal(ops.linear(x, layer, Activation.GELU, residual), apart)
