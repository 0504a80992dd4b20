"""Every back end against the reference, and the native builds against each other to the bit."""

import random

import pytest
import torch

from tests.support.engines import BACKENDS, NATIVE
from tests.support.interpreter import DTYPES, interpreted
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.ops import AttentionSpec, CacheShape, FlatBatch
from tokenloom_model.scheduling.queries import SamplingParams

# An overflow to infinity is meant, and NumPy would report it from under Triton's interpreter.
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def triton(*variants):
    return [pytest.param(variant, marks=pytest.mark.triton) for variant in variants]


in_every_precision = pytest.mark.parametrize("agree", ["native", *triton(*DTYPES)], indirect=True)
in_float32 = pytest.mark.parametrize("agree", ["native", *triton("float32")], indirect=True)
on_every_backend = pytest.mark.parametrize("backend", [*BACKENDS, *triton("cuda")])


def opened(backend):
    return interpreted() if backend == "cuda" else open_backend(backend, 2)


@pytest.fixture(scope="module")
def agree(request):
    reference = open_backend("reference", 1)
    if getattr(request, "param", "native") == "native":
        builds = [open_backend(name, threads) for name in NATIVE for threads in (1, 3)]
    else:
        builds = [interpreted(request.param)]

    def check(operation, tolerance=2e-5):
        results = []
        for ops in (reference, *builds):
            torch.manual_seed(0)
            results.append(operation(ops))
        rounding = 0
        if builds[0].dtype != torch.float32 and results[0].numel():
            rounding = 4 * torch.finfo(builds[0].dtype).eps * results[0].abs().max().item()
        result = results[1].float() if results[1].dtype == builds[0].dtype else results[1]
        torch.testing.assert_close(result, results[0], atol=tolerance + rounding, rtol=tolerance)
        assert all(torch.equal(result, results[1]) for result in results[2:])
        return results[1]

    return check


@pytest.mark.parametrize("rows", [0, *range(1, 14), 25, 100])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (64, 96), (77, 45)])
@in_every_precision
@pytest.mark.one_in(5)
def test_linear_of_any_shape(agree, rows, inputs, outputs):
    def linear(ops):
        layer = ops.prepare_linear([torch.randn(inputs, outputs).T], torch.randn(outputs))
        return ops.linear(torch.randn(rows, inputs), layer, residual=torch.randn(rows, outputs))

    agree(linear)


@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("bias", [False, True])
@in_every_precision
def test_gated_linear(agree, activation, bias):
    def linear(ops):
        layer = ops.prepare_linear(
            [torch.randn(74, 20) / 4], torch.randn(74) if bias else None, True
        )
        return ops.linear(torch.randn(5, 20), layer, activation)

    agree(linear)


@pytest.mark.parametrize("activation", Activation)
@in_float32
def test_activations_over_the_whole_range(agree, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e30, -3e3, -90, 90, 3e3, 1e30])])
    identity = torch.ones(1, 1)
    agree(lambda ops: ops.linear(x[:, None], ops.prepare_linear([identity]), activation), 1e-6)


@pytest.mark.parametrize(("total", "step"), [(1 + 2**-23, 2**-23), (2**-127 + 2**-149, 2**-149)])
@pytest.mark.parametrize("backend", NATIVE)
def test_a_product_just_short_of_half_a_step_is_rounded_once(backend, total, step):
    """In float64 the sum is a tie, which would then round up."""
    ops, root = open_backend(backend, 1), (step / 2) ** 0.5
    layer = ops.prepare_linear([torch.tensor([[1, root * (1 - 2**-23)]])])
    assert ops.linear(torch.tensor([[total, root * (1 + 2**-23)]]), layer).item() == total


@in_float32
def test_embedding_reads_back_the_weight(agree):
    weight, ids = torch.randn(70, 19), ints([0, 69, 31, 32, 0])
    assert torch.equal(agree(lambda ops: ops.embed(ops.prepare_linear([weight]), ids)), weight[ids])


@pytest.mark.parametrize("width", [2, 16, 77, 768])
@in_every_precision
def test_norms(agree, width):
    def vector():
        return torch.randn(width)

    agree(lambda ops: ops.layer_norm(torch.randn(40, width) + 1, vector(), vector(), 1e-2))
    agree(lambda ops: ops.rms_norm(torch.randn(40, width), vector(), 1e-6))


@pytest.mark.parametrize("dim", [2, 12, 64])
@in_float32
def test_head_norm_and_rotary_leave_the_values_alone(agree, dim):
    original = torch.randn(3, 5 * dim)

    def turn(ops):
        qkv = original.clone()
        ops.head_norm(qkv, torch.randn(4, dim), 1e-6)
        ops.rotary(qkv, 4, dim, ints([7, 0, 3]), torch.randn(8, dim))
        ops.rotary(qkv, 4, dim, ints([1, 1, 2]), torch.randn(8, max(dim - 4, 2)))
        return qkv

    assert torch.equal(agree(turn)[:, 4 * dim :], original[:, 4 * dim :])


@pytest.mark.parametrize("window", [None, 1, 5, 16, 37])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 64), (7, 1, 12), (6, 2, 100)])
@in_every_precision
@pytest.mark.one_in(19)
def test_attention_over_scattered_blocks(agree, heads, kv_heads, dim, window):
    def attend(ops):
        cache = ops.new_cache(CacheShape(2, kv_heads, dim), 24)
        cache.fill_(torch.nan)  # Whatever a block held before must not show.
        layer = ops.prepare_attention(AttentionSpec(heads, kv_heads, dim, 0.2, window), cache, 1)
        table = torch.randperm(24, dtype=torch.int32).view(3, 8)
        done, outputs = [0, 0, 0], []
        for counts in ([70, 1, 16], [1, 15, 1], [33, 2, 5]):
            positions = [done[s] + i for s, count in enumerate(counts) for i in range(count)]
            starts = ints([0, *counts]).cumsum(0).int()
            batch = FlatBatch(ints(positions), ints(positions), starts, table)
            qkv = torch.randn(len(positions), (heads + 2 * kv_heads) * dim)
            outputs.append(ops.attention(qkv, layer, batch))
            done = [a + b for a, b in zip(done, counts, strict=True)]
        return torch.cat(outputs)

    agree(attend)


@pytest.mark.parametrize("lengths", [[300], [1, 49, 16, 139]])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(3, 3, 32), (3, 1, 12), (1, 1, 100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_encoders_attention_equals_that_over_a_cache(lengths, heads, kv_heads, dim, dtype):
    torch.manual_seed(0)
    positions = ints([position for length in lengths for position in range(length)])
    table = torch.randperm(80, dtype=torch.int32).view(4, 20)[: len(lengths)]
    batch = FlatBatch(positions, positions, ints([0, *lengths]).cumsum(0).int(), table)
    qkv = torch.randn(len(positions), (heads + 2 * kv_heads) * dim)
    queries, kv = (each.contiguous() for each in qkv.tensor_split([heads * dim], dim=1))
    for ops in (open_backend(name, threads) for name in NATIVE for threads in (1, 3)):
        cache = ops.new_cache(CacheShape(1, kv_heads, dim), 80).to(dtype)
        layer = ops.prepare_attention(
            AttentionSpec(heads, kv_heads, dim, 0.2, causal=False), cache, 0
        )
        found = ops.attention(qkv, layer, batch).split(lengths)
        ops.write_cache(kv, layer, batch)
        for ours, own, blocks in zip(found, queries.split(lengths), table, strict=True):
            one = FlatBatch(positions, positions, ints([0, len(own)]), blocks[None])
            assert torch.equal(ours, ops.full_attention(own, layer, one, len(own)))


@pytest.mark.parametrize("length", [1, 16, 139])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(2, 2, 64), (3, 1, 12), (2, 2, 100)])
@in_every_precision
@pytest.mark.one_in(14)
def test_full_attention_over_keys_written_in_pieces(agree, heads, kv_heads, dim, length):
    def attend(ops):
        cache = ops.new_cache(CacheShape(2, kv_heads, dim), 27)
        cache.fill_(torch.nan)
        layer = ops.prepare_attention(AttentionSpec(heads, kv_heads, dim, 0.2), cache, 1)
        table = torch.randperm(27, dtype=torch.int32).view(3, 9)
        for piece in torch.arange(length, dtype=torch.int32).split(70):
            positions = piece.repeat(3)
            batch = FlatBatch(positions, positions, ints(range(4)) * len(piece), table)
            ops.write_cache(torch.randn(len(positions), 2 * kv_heads * dim), layer, batch)
        unused = ints([0] * 63)
        batch = FlatBatch(unused, unused, ints([0, 1, 58, 63]), table)
        return ops.full_attention(torch.randn(63, heads * dim), layer, batch, length)

    agree(attend)


@pytest.mark.parametrize(("tokens", "length", "dim"), [(1, 1, 64), (13, 139, 12), (6, 32, 64)])
@in_every_precision
def test_one_heads_attention_weights(agree, tokens, length, dim):
    def weights(ops):
        cache = ops.new_cache(CacheShape(2, 3, dim), 9)
        cache.fill_(torch.nan)
        layer = ops.prepare_attention(AttentionSpec(3, 3, dim, 0.2), cache, 1)
        blocks, positions = torch.randperm(9, dtype=torch.int32), ints(range(length))
        batch = FlatBatch(positions, positions, ints([0, length]), blocks[None])
        ops.write_cache(torch.randn(length, 6 * dim), layer, batch)
        return ops.attention_weights(torch.randn(tokens, dim), layer, 2, blocks, length)

    agree(weights)


@pytest.mark.parametrize(("rows", "columns"), [(1, 20), (5, 3), (5, 4), (40, 131)])
@pytest.mark.parametrize("width", [1, 7, 21])
@in_float32
def test_weights_are_standardised_however_small_and_then_smoothed(agree, rows, columns, width):
    def add(ops):
        weights, total = torch.rand(rows, 140), torch.randn(rows, columns)
        weights[:, 1] *= 1e-30
        weights[:, 2] = 0
        ops.add_standardised(total, weights, width)
        return total

    agree(add)


@in_float32
def test_greedy_takes_the_lowest_of_equals_and_flags_broken_rows(agree):
    logits = torch.full((6, 101), -5.0)
    logits[0, [40, 17, 99]] = 2
    logits[1, 100] = -1
    logits[3, 60] = torch.nan
    logits[4, 3] = torch.inf
    logits[5] = -torch.inf
    assert agree(lambda ops: ops.sample(logits, [SamplingParams()] * 6)).tolist() == [
        17,
        100,
        0,
        -1,
        -1,
        -1,
    ]


@pytest.mark.parametrize("size", [1, 17, 50_257])
@in_float32
def test_log_softmax(agree, size):
    agree(lambda ops: ops.log_softmax(torch.randn(3, size) * 6 - 100))


@pytest.mark.parametrize("k", [1, 5, 300, 5000])
@in_float32
@pytest.mark.one_in(4)
def test_top_k_with_ties_bans_and_nans(agree, k):
    values = torch.randint(0, 40, (4, 1003)).float()
    values[1] = torch.arange(1003)  # Every value beats all before it.
    values[2, 3:] = -torch.inf
    values[3, ::2] = torch.nan
    agree(lambda ops: ops.top_k(values, k)[0], tolerance=0)
    agree(lambda ops: ops.top_k(values, k)[1], tolerance=0)


@in_float32
def test_top_k_of_long_rows_whose_best_lie_a_power_of_two_apart(agree):
    values = torch.randn(3, 20_000)
    values[0, 5::4096] = torch.tensor([7.0, 9, 7, 8, 7])
    values[1] = -torch.inf
    values[1, [19_999, 4097, 1]] = torch.tensor([1, torch.nan, torch.inf])
    values[2] = -values[2].abs()
    values[2, [9000, 3, 17_000]] = torch.tensor([0.0, -0.0, 0.0])
    agree(lambda ops: torch.cat(ops.top_k(values, 7)), tolerance=0)


TEMPERATURES = [1e-44, 1e-30, 0.3, 1, 7, 3e38]
FILTERS = [
    {},
    {"top_k": 7},
    {"top_k": 2**32 - 1},
    {"top_p": 0.9},
    {"top_p": 1e-30},
    {"top_p": 0.9999999},
    {"min_p": 0.02},
    {"min_p": 1},
    {"top_k": 50, "top_p": 0.7, "min_p": 0.05},
]


@in_float32
def test_draws_of_every_kind_from_long_rows_in_one_batch(agree):
    draws = [
        SamplingParams(
            temperature, **filters, seed=2**64 - 1 - 7**i % 2**64, sequence_index=j, position=i
        )
        for i, temperature in enumerate(TEMPERATURES)
        for j, filters in enumerate(FILTERS)
    ]

    def sample(ops):
        logits = torch.randn(len(draws), 8300) * 3
        logits[::4] = logits[::4].round()  # Ties.
        logits[1::7, 4:] = -torch.inf
        return ops.sample(logits, draws)

    assert agree(sample, tolerance=0).max() > 4096


@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("filters", FILTERS, ids=str)
@in_float32
@pytest.mark.one_in(54)
def test_draws_equal_the_specification(agree, temperature, filters):
    def sample(ops):
        logits = torch.randn(40, 1003) * 3
        logits[10:20] = logits[10:20].round()  # Ties.
        logits[20:25, 4:] = -torch.inf
        keys = [
            {"seed": 2**64 - 1 - 7**i % 2**64, "sequence_index": i % 3, "position": i}
            for i in range(40)
        ]
        return ops.sample(logits, [SamplingParams(temperature, **filters, **key) for key in keys])

    agree(sample, tolerance=0)


@pytest.mark.parametrize("size", [1, 32, 77, 9001])
@in_float32
def test_a_mask_keeps_the_scores_whose_bits_are_set(agree, size):
    words = -(-size // 32)
    masks = [random.Random(size).randbytes(4 * words), None, bytes(4 * words), b"\xff" * 4 * words]
    scores = torch.randn(len(masks), size)

    def mask(ops):
        ops.mask(masked := scores.clone(), masks)
        return masked

    kept = [[m is None or m[t // 8] >> t % 8 & 1 == 1 for t in range(size)] for m in masks]
    assert torch.equal(agree(mask, tolerance=0), scores.where(torch.tensor(kept), -torch.inf))
