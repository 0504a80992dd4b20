"""The operations of the newer families: against the reference, and the builds to the bit."""

import gguf
import pytest
import torch

from tests.model.backends.test_ops import (
    agree,  # noqa: F401
    in_every_precision,
    in_float32,
    ints,
    on_every_backend,
    opened,
)
from tests.support.engines import NATIVE
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.ops import ExpertsSpec
from tokenloom_model.backends.quantised import Blocks
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec, StateSlot
from tokenloom_model.cache.state import Segment
from tokenloom_model.runners.chunks import segment_table

# ruff: noqa: F811 (`agree` is a fixture)
WIDTH, INNER, COUNT = 64, 96, 5


def mixture(ops, spec, gate=lambda weight: weight, value=lambda weight: weight):
    def expert():
        parts = [of(torch.randn(INNER, WIDTH) / 2) for of in (gate, value)]
        up = ops.prepare_linear(parts, torch.randn(2 * INNER), gated=True)
        return up, ops.prepare_linear([torch.randn(WIDTH, INNER) / 30], torch.randn(WIDTH))

    return ops.prepare_experts(spec, [expert() for _ in range(COUNT)])


@in_every_precision
@pytest.mark.parametrize(
    ("tokens", "spec"),
    [
        (1, ExpertsSpec(1, Activation.SILU, normalised=False)),
        (37, ExpertsSpec(3, Activation.CLAMPED_SILU)),
        (4, ExpertsSpec(COUNT, Activation.GELU_TANH, scales=torch.linspace(0.5, 2, COUNT))),
    ],
)
def test_experts(agree, tokens, spec):
    def run(ops):
        x, residual = torch.randn(2, tokens, WIDTH)
        return ops.experts(x, torch.randn(tokens, COUNT), mixture(ops, spec), residual)

    agree(run, 1e-4)


@in_float32
def test_of_experts_with_equal_scores_the_first_are_used(agree):
    def run(ops):
        layer, x = mixture(ops, ExpertsSpec(2, Activation.SILU)), torch.randn(1, WIDTH).repeat(3, 1)
        return ops.experts(
            x, torch.tensor([[0.0, 1, 1, 1, 1], [0, 1, 1, 0, 0], [0, 0, 0, 1, 1]]), layer
        )

    tied, first, last = agree(run, 1e-4)
    assert torch.equal(tied, first)
    assert not torch.allclose(tied, last)


@pytest.mark.parametrize("backend", NATIVE)
def test_scores_that_are_not_numbers_spoil_only_their_token(backend):
    ops = open_backend(backend, 2)
    layer, x = mixture(ops, ExpertsSpec(2, Activation.SILU)), torch.randn(3, WIDTH)
    scores = torch.tensor([[torch.nan] * COUNT, [1.0] * COUNT, [1.0] * (COUNT - 1) + [torch.nan]])
    assert ops.experts(x, scores, layer).isnan().all(1).tolist() == [True, False, True]


def stored_as(kind):
    def quantise(weight):
        data = gguf.quantize(weight.numpy(), gguf.GGMLQuantizationType[kind])
        return Blocks(kind, torch.from_numpy(data), weight.shape[1])

    return quantise


@pytest.mark.parametrize("activation", [Activation.SILU, Activation.CLAMPED_SILU])
@pytest.mark.parametrize("values", ["Q8_0", "MXFP4"])
def test_quantised_experts_of_one_kind_or_two_have_the_same_bits_in_any_batch(values, activation):
    def run(backend, threads, precision, rows):
        torch.manual_seed(0)
        ops = open_backend(backend, threads, precision)
        layer = mixture(ops, ExpertsSpec(2, activation), stored_as("Q8_0"), stored_as(values))
        x, scores = torch.randn(40, WIDTH), torch.randn(40, COUNT)
        return torch.cat(
            [
                ops.experts(*part, layer)
                for part in zip(x.split(rows), scores.split(rows), strict=True)
            ]
        )

    alone = run(NATIVE[0], 1, "stored", 1)
    for backend in NATIVE:
        assert torch.equal(run(backend, 5, "stored", 40), alone)
        assert torch.equal(run(backend, 3, "stored", 3), alone)
    widened = run("reference", 1, "float32", 40)
    assert (alone - widened).norm() < 0.02 * widened.norm()


class Net:
    """A delta net whose states are lists of two blocks, after three units of another layer."""

    def __init__(self, ops, tiled=False, taps=4):
        self.ops, channels = ops, 2 * 2 * 20 + 4 * 40
        weights = torch.randn(taps, channels), -torch.rand(4), torch.randn(4)
        spec = DeltaSpec(2, 4, 20, 40, Activation.SILU, tiled, *weights)
        self.layer = ops.prepare_state(
            spec, StateSlot(torch.full((10, 4, spec.unit_floats), torch.nan), 3)
        )
        self.inputs = torch.randn(45, channels), torch.randn(45, 8) * 12

    def run(self, rows, *segments):
        firsts = [0, *(segment.end for segment in segments)]
        table = segment_table(list(zip(firsts, segments, strict=False)), 2)
        inputs = (each[rows].contiguous() if rows else None for each in self.inputs)
        return self.step(*inputs, table)

    def step(self, qkv, gates, table):
        return self.ops.delta_net(qkv, gates, self.layer, table)


class Delayed(Net):
    def __init__(self, ops):
        self.ops, spec = ops, DelaySpec(300)
        self.layer = ops.prepare_state(
            spec, StateSlot(torch.full((10, 4, spec.unit_floats), torch.nan), 3)
        )
        self.inputs = (torch.randn(45, 300),)

    def step(self, x, table):
        return self.ops.delay(x, self.layer, table)


A, B, C, D = [5, 0], [1, 7], [9, 2], [3, 4]


@in_float32
@pytest.mark.parametrize("options", [{}, {"tiled": True, "taps": 1}])
def test_a_delta_net_has_the_same_bits_however_it_is_cut_and_moved(agree, options):
    def run(ops):
        net, every = Net(ops, **options), list(range(45))
        whole = net.run(every, Segment(45))
        cut = [net.run(every[:2], Segment(1, (), A), Segment(2, A, B))]
        # A snapshot in mid-chunk, one at its end, and a second sequence that starts from the first.
        cut += [
            net.run(
                every[2:40] + every[7:9],
                Segment(5, B, C),
                Segment(38, C, A),
                Segment(38, A, B),
                Segment(40, C, D),
            )
        ]
        cut += [net.run(every[9:10] + every[40:], Segment(1, D, D), Segment(6, B, B))]
        order = every[:40] + every[7:10] + every[40:]
        assert torch.equal(torch.cat(cut), whole[order]) or not ops.exact
        return torch.cat(cut)

    agree(run, 1e-4)


@on_every_backend
@pytest.mark.parametrize("kind", [Net, Delayed])
@pytest.mark.parametrize("kept", [1, 3, 24])
def test_any_first_few_tokens_of_a_log_can_be_redone(backend, kind, kept):
    layer, every = kind(opened(backend)), list(range(45))
    whole = layer.run(every, Segment(45))
    layer.run(every[:6], Segment(6, (), A))
    logged = Segment(24, A, (), B)
    assert torch.equal(layer.run(every[6:30], logged), whole[6:30])
    layer.run([], logged._replace(end=kept, target=A))
    assert torch.equal(layer.run(every[6 + kept :], Segment(39 - kept, A, A)), whole[6 + kept :])


@on_every_backend
def test_a_delay_gives_each_token_the_one_before(backend):
    layer = Delayed(opened(backend))
    expected = torch.cat([torch.zeros(1, 300), layer.inputs[0][:4]])
    assert torch.equal(layer.run(list(range(5)), Segment(2, (), A), Segment(5, A, B)), expected)


def test_gates_caps_and_parts(agree):
    def run(ops):
        x = ops.take_parts(ops.join(torch.randn(3, 14), torch.randn(3, 21)), ints([4, 0, 0]), 7)
        ops.multiply(x, torch.randn(3, 21), Activation.SILU)
        ops.multiply(x, torch.randn(3, 1), Activation.SIGMOID)
        ops.scale(x, 300)
        ops.soft_cap(x, 30)
        return x

    assert agree(run).abs().max() == 30
