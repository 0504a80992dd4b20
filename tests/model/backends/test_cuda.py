"""What the Triton kernels promise beyond agreeing with the reference."""

import pytest
import torch

from tests.support.interpreter import DTYPES, interpreted
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import attention, cache, linear, tiling
from tokenloom_model.backends.cuda.attention import AttentionTiles
from tokenloom_model.backends.cuda.tiling import TILES
from tokenloom_model.backends.ops import AttentionSpec, CacheShape, FlatBatch
from tokenloom_model.backends.reference import ReferenceOps
from tokenloom_model.runners.chunks import indices
from tokenloom_model.scheduling.queries import SamplingParams

pytestmark = pytest.mark.triton


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def span(start, end, blocks):
    positions = indices(range(start, end))
    return FlatBatch(positions, positions, indices([0, end - start]), indices(blocks)[None])


@pytest.mark.parametrize("precision", DTYPES)
def test_a_row_has_the_same_bits_in_any_tile_and_at_any_place(precision):
    layer = interpreted(precision).prepare_linear([torch.randn(38, 150)], torch.randn(38), True)
    x, residual = torch.randn(20, 150), torch.randn(20, 19)
    first, *others = (linear.linear(x, layer, Activation.SILU, residual, tile) for tile in TILES)
    assert all(torch.equal(first, other) for other in others)
    alone = linear.linear(x[17:18], layer, Activation.SILU, residual[17:18], TILES[0])
    assert torch.equal(alone, first[17:18])


@pytest.mark.parametrize(
    ("rows", "columns", "size"),
    [(1, 128_256, 16), (16, 2048, 16), (64, 2048, 32), (256, 2048, 64), (256, 16_384, 128)],
)
def test_tiles_grow_with_the_batch_while_the_gpu_stays_full(rows, columns, size):
    assert tiling.choose_tile(list(TILES), rows, columns, processors=132).size == size


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_the_cublas_switch_computes_the_same_layer(gated, precision):
    x, weight, bias = torch.randn(35, 20), torch.randn(74, 20), torch.randn(74)
    residual = torch.randn(35, 37 if gated else 74)
    exact, inexact = (
        ops.linear(x, ops.prepare_linear([weight], bias, gated), Activation.GELU, residual)
        for ops in (interpreted(precision), interpreted(precision, cublas=True))
    )
    torch.testing.assert_close(inexact, exact, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_cublas_is_asked_for_a_float32_product(dtype):
    """A meta tensor takes the path of a GPU's."""
    x, weight = (torch.empty(rows, 20, dtype=dtype, device="meta") for rows in (3, 7))
    product = linear._product(x, weight)
    assert (product.shape, product.dtype) == ((3, 7), torch.float32)


@pytest.mark.parametrize(("precision", "window"), [("float32", None), ("float16", 5)])
def test_a_token_in_a_chunk_has_the_bits_of_the_same_token_decoded(precision, window):
    """The chunk's tokens lie on both sides of the edge of a tile of keys."""
    ops, qkv, blocks = interpreted(precision), torch.randn(74, 5 * 12), [3, 0, 4, 1, 2]
    store = ops.new_cache(CacheShape(1, 1, 12), 5).fill_(torch.nan)
    layer = ops.prepare_attention(AttentionSpec(3, 1, 12, 0.3, window), store, 0)
    ops.write_cache(qkv[:61, 36:], layer, span(0, 61, blocks))
    decoded = [ops.attention(qkv[i : i + 1], layer, span(i, i + 1, blocks)) for i in range(61, 74)]
    assert torch.equal(ops.attention(qkv[61:], layer, span(61, 74, blocks)), torch.cat(decoded))


@pytest.mark.parametrize(
    ("precision", "window", "sinks"),
    [("float32", None, False), ("float16", 600, True), ("bfloat16", 20, False)],
)
def test_a_token_has_the_same_bits_in_any_tile_and_with_its_keys_split(precision, window, sinks):
    """The chunk lies on both sides of the end of the second split, and beside a short row."""
    ops, end, blocks = interpreted(precision), 1050, [*range(66)][::-1]
    spec = AttentionSpec(3, 1, 12, 0.3, window, sinks=torch.randn(3) if sinks else None)
    qkv = torch.randn(end, 5 * 12).to(ops.dtype).float()

    def filled(ops):
        store = ops.new_cache(CacheShape(1, 1, 12), len(blocks)).fill_(torch.nan)
        ops.write_cache(
            qkv[:, 36:], layer := ops.prepare_attention(spec, store, 0), span(0, end, blocks)
        )
        return layer

    def attend(start, stop, ways, processors=1):
        rows = indices([5, *range(start, stop)])
        batch = FlatBatch(rows, rows, indices([0, 1, len(rows)]), indices(blocks).repeat(2, 1))
        return attention.attend(qkv[rows], layer, batch, ways, processors)

    layer, reference = filled(ops), ReferenceOps()
    plain = attend(1000, end, AttentionTiles(0, splits=False))
    expected = reference.attention(qkv[1000:], filled(reference), span(1000, end, blocks))
    tolerance = 1e-5 + 4 * torch.finfo(ops.dtype).eps
    torch.testing.assert_close(plain[1:].float(), expected, atol=tolerance, rtol=tolerance)
    for wide in attention.wide_tiles(spec, ops.dtype):
        assert torch.equal(attend(1000, end, AttentionTiles(wide, splits=True)), plain)
    for start, stop, processors in [
        (1023, 1024, 9),
        (1024, 1025, 9),
        (1020, 1029, 1),
        (1049, end, 1),
    ]:
        split = attend(start, stop, AttentionTiles(0, splits=True), processors)
        assert torch.equal(split, plain[[0, *range(start - 999, stop - 999)]])


def test_one_long_row_fills_the_gpu_and_a_prompt_takes_the_wide_tile(monkeypatch):
    launches = []
    monkeypatch.setattr(
        attention, "launch", lambda _, grid, *a, **k: launches.append((grid, a[-3]))
    )
    ops, spec = interpreted("float16"), AttentionSpec(32, 8, 64, 0.125)
    layer = ops.prepare_attention(spec, ops.new_cache(CacheShape(1, 8, 64), 1), 0)
    ways = ops.tiling.for_attention(spec, ops.dtype)
    for tokens in (1, 2048):
        batch = span(16_000 - tokens, 16_000, [0] * 1000)
        attention.attend(torch.empty(tokens, 2048), layer, batch, ways, 132)
    assert (launches[0], launches[-1]) == (((1, 8, 32), 16), ((65, 8, 1), 128))


def test_padding_touches_no_block_and_changes_no_token():
    ops, qkv = interpreted(), torch.randn(8, 3 * 4)
    store = ops.new_cache(CacheShape(1, 1, 4), 3).zero_()
    layer = ops.prepare_attention(AttentionSpec(1, 1, 4, 0.5), store, 0)
    expected, written = ops.attention(qkv[:3], layer, span(0, 3, [2])), store.clone()
    positions = indices([0, 1, 2, 0, 0, 0, 0, 0])
    table = indices([2, 0, 0, 0, 1, 1, 1, 1]).view(2, 4).T
    padded = FlatBatch(positions, positions, indices([0, 3, 3, 3, 3]), table)
    assert torch.equal(ops.attention(qkv, layer, padded)[:3], expected)
    assert torch.equal(store, written)


def test_a_token_finds_its_sequence_among_hundreds():
    ops, qkv = interpreted(), torch.randn(1, 3 * 4)
    store = ops.new_cache(CacheShape(1, 1, 4), 300).zero_()
    layer = ops.prepare_attention(AttentionSpec(1, 1, 4, 0.5), store, 0)
    starts, table = indices([0] * 291 + [1] * 10), indices(range(300))[:, None]
    ops.attention(qkv, layer, FlatBatch(indices([0]), indices([0]), starts, table))
    assert store.flatten(1).any(1).nonzero().tolist() == [[290]]


def test_blocks_past_two_billion_elements_are_written_read_and_copied():
    ops, shape, qkv = interpreted("float16"), CacheShape(8, 1, 16), torch.randn(2, 48)
    last = 2**31 // (ops.block_bytes(shape) // 2) + 1
    store = ops.new_cache(shape, last + 1)  # Only the pages that are touched take memory.
    layer = ops.prepare_attention(AttentionSpec(1, 1, 16, 0.5), store, 7)
    near, far = (ops.attention(qkv, layer, span(0, 2, [block])) for block in (0, last))
    assert torch.equal(near, far)
    cache.copy_blocks(store, indices([1]), indices([last, last - 1]))
    assert torch.equal(store[last - 1, 7, :, :2], store[0, 7, :, :2])


def test_blocks_are_copied_in_order():
    store = torch.arange(5.0)[:, None].repeat(1, 5000)
    cache.copy_blocks(store, indices([3]), indices([0, 1, 2, 0, 1, 3, 2, 4]))
    assert torch.equal(store, torch.tensor([2.0, 0, 2, 0, 4])[:, None].expand(5, 5000))


def test_a_seed_gives_the_tokens_that_it_gives_on_the_cpu():
    draws = [
        SamplingParams(1.0, seed=0, position=1),
        SamplingParams(1.0, seed=2**63 + 5, sequence_index=1, position=9),
    ]
    assert interpreted().sample(torch.zeros(2, 50_257), draws).tolist() == [4505, 17060]
