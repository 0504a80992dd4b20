"""Rounding to 4 to 6 bits: close, better for having seen inputs, and alike on every build."""

import pytest
import torch

from tests.support.engines import NATIVE
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cpu.coded import CodedLinear
from tokenloom_model.backends.devices import open_backend


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(result, expected):
    return (result - expected).norm() / expected.norm()


def rounded(ops, weight, seen=None, head=False, **options):
    layer = ops.prepare_linear([weight], **options)
    if head:
        ops.prepare_head(layer)
    list(ops.round_layers(ops.linear(x, layer) for x in ([] if seen is None else [seen])))
    return layer


@pytest.mark.parametrize(
    ("outputs", "head", "bits", "loss"),
    [(1024, False, 4.32, 0.085), (256, False, 5.32, 0.042), (1024, True, 6.57, 0.018)],
)
def test_the_error_is_what_the_bits_allow(outputs, head, bits, loss):
    ops, weight = open_backend("auto", 2, "int4"), torch.randn(outputs, 512) / 50
    layer = rounded(ops, weight, head=head)
    assert layer.arrays["codes"].nbytes * 8 / weight.numel() == pytest.approx(bits, abs=0.01)
    assert error(ops.embed(layer, torch.arange(outputs, dtype=torch.int32)), weight) < loss
    x = torch.randn(9, 512)
    assert error(ops.linear(x, layer), x @ weight.T) < 1.1 * loss


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (77, 45), (300, 400)])
@pytest.mark.parametrize("gated", [False, True])
def test_every_build_rounds_and_multiplies_alike(inputs, outputs, gated):
    weight = torch.randn(outputs * (1 + gated), inputs) / inputs**0.5
    bias, x = torch.randn(len(weight)), torch.randn(40, inputs)
    reference = open_backend("reference", 1)
    expected = reference.linear(x, reference.prepare_linear([weight], bias, gated), Activation.SILU)
    results = []
    for ops in [open_backend(name, threads, "int4") for name in NATIVE for threads in (1, 3)]:
        layer = rounded(ops, weight, x, bias=bias, gated=gated)
        results.append((layer.arrays["codes"], whole := ops.linear(x, layer, Activation.SILU)))
        assert error(whole, expected) < 0.1
        assert all(map(torch.equal, results[-1], results[0]))
        for rows in (1, 5, 13):
            assert torch.equal(ops.linear(x[:rows], layer, Activation.SILU), whole[:rows])


def test_inputs_that_were_seen_to_be_large_get_the_finer_weights():
    ops, weight, sizes = open_backend("auto", 2, "int4"), torch.randn(512, 256), torch.ones(256)
    sizes[::40] = 100
    seen, x = torch.randn(2, 64, 256) * sizes
    blind, informed = (
        error(ops.linear(x, rounded(ops, weight, each)), x @ weight.T) for each in (None, seen)
    )
    assert informed < blind / 2


@pytest.mark.parametrize("size", [0, 1e-12, 1e12])
def test_weights_of_any_size_are_rounded(size):
    ops, weight = open_backend("auto", 1, "int4"), torch.randn(64, 64) * size
    weight[3], weight[:, 5] = 0, 0
    back = ops.embed(rounded(ops, weight), torch.arange(64, dtype=torch.int32))
    assert (back - weight).abs().max() <= 0.4 * size
    assert not back[3].any()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"spread": None}, "spread is missing"),
        ({"codes": torch.zeros(2, 999, dtype=torch.int8)}, "codes is"),
        ({"order": torch.zeros(50, dtype=torch.int32)}, "order is"),
    ],
)
def test_arrays_of_another_layer_are_refused(change, words):
    arrays = rounded(open_backend("auto", 1, "int4"), torch.randn(40, 50)).arrays | change
    with pytest.raises(ValueError, match=words):
        CodedLinear.restored(50, 40, False, {k: v for k, v in arrays.items() if v is not None})
