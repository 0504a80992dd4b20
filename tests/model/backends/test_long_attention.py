"""Attention over hundreds of positions, on a cache of 32 or 16 bits."""

import pytest
import torch

from tests.support.engines import NATIVE
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.ops import AttentionSpec, CacheShape, FlatBatch

LENGTH, HEADS, DIM = 610, 4, 40
BLOCKS = 39


def attend(ops, qkv, step, window=None):
    cache = ops.new_cache(CacheShape(1, 2, DIM), BLOCKS)
    cache.fill_(torch.nan)
    layer = ops.prepare_attention(AttentionSpec(HEADS, 2, DIM, 0.2, window), cache, 0)
    table, outputs = (torch.arange(BLOCKS, dtype=torch.int32) * 7 % BLOCKS)[None], []
    for positions in torch.arange(len(qkv), dtype=torch.int32).split(step):
        starts = torch.tensor([0, len(positions)], dtype=torch.int32)
        batch = FlatBatch(positions, positions, starts, table)
        outputs.append(ops.attention(qkv[positions], layer, batch))
    return torch.cat(outputs)


@pytest.mark.parametrize("window", [None, 5, 300])
@pytest.mark.parametrize("kv_precision", ["float32", "float16"])
def test_any_chunking_gives_the_bits_of_decoding(kv_precision, window):
    qkv = torch.randn(LENGTH, 2 * HEADS * DIM, generator=torch.Generator().manual_seed(0))
    held = qkv.clone()
    held[:, HEADS * DIM :] = held[:, HEADS * DIM :].to(getattr(torch, kv_precision))
    decoded = attend(open_backend("auto", 1), held, 1, window)
    expected = attend(open_backend("reference", 1), held, LENGTH, window)
    torch.testing.assert_close(decoded, expected, atol=2e-5, rtol=2e-5)
    for name in NATIVE:
        ops = open_backend(name, 2, kv_precision=kv_precision)
        for step in (1, 7, 253):
            assert torch.equal(attend(ops, qkv, step, window), decoded)


@pytest.mark.parametrize("name", NATIVE)
def test_a_16_bit_cache_rounds_to_the_nearest_even_and_never_to_infinity(name):
    values = torch.tensor(
        [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 6.1e-5, 65519, 65520, 1e9]
    )
    values = torch.cat([values, -values]).repeat(5)
    qkv = torch.cat([torch.zeros((HEADS + 2) * DIM), values])[None]
    result = attend(open_backend(name, 1, kv_precision="float16"), qkv, 1)
    assert torch.equal(
        result.view(2, 2, DIM)[:, 0].flatten(), values.clamp(-65504, 65504).half().float()
    )
