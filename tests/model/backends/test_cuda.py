"""What the Triton kernels promise beyond agreeing with the reference."""

import pytest
import torch

from tests.support.interpreter import DTYPES, interpreted
from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda import cache, linear, tiling
from tokenloom_model.backends.cuda.tiling import TILES
from tokenloom_model.backends.ops import CPU, AttentionSpec, CacheShape, FlatBatch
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


def test_a_tile_that_rounds_differently_or_does_not_fit_is_not_used(monkeypatch, caplog):
    def device(x, layer, activation, residual, tile):
        if tile.size == 128:
            raise tiling.OutOfResources(200_000, 100_000, "shared memory")
        result = linear.linear(x, layer, activation, residual, tile)
        if tile.size == 64:
            result[40, 3] = result[40, 3].nextafter(torch.tensor(0.0))
        return result

    monkeypatch.setattr(tiling, "linear", device)
    assert [tile.size for tile in tiling.agreeing_tiles(CPU, torch.float16)] == [16, 32]
    assert "64 rows round differently" in caplog.text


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
