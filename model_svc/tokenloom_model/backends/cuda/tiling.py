"""Which tile a linear layer runs in: small ones to stream weights, large ones to reuse them."""

import logging

import torch
from triton.runtime.errors import OutOfResources

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.cuda.launch import span, tiles
from tokenloom_model.backends.cuda.linear import Tile, linear, pack

_log = logging.getLogger(__name__)

TILES = (Tile(16, 2, 8), Tile(32, 4, 5), Tile(64, 4, 3), Tile(128, 8, 3))


def agreeing_tiles(device: torch.device, dtype: torch.dtype) -> list[Tile]:
    """The smallest tile, which defines the answer, and those that give its bits on this device.

    All take a sum in one order, but they may use different tensor-core instructions, and NVIDIA
    does not promise that those round alike.
    """
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 48, 512, generator=generator)
    x = (x * torch.randn(x.shape, generator=generator).exp()).to(device)
    layer = pack([weight], None, False, device, dtype)
    expected = linear(x, layer, Activation.IDENTITY, None, TILES[0])
    agreeing = [TILES[0]]
    for tile in TILES[1:]:
        try:
            if torch.equal(linear(x, layer, Activation.IDENTITY, None, tile), expected):
                agreeing.append(tile)
            else:
                _log.warning("Tiles of %d rows round differently here and are not used", tile.size)
        except OutOfResources:
            _log.info("Tiles of %d rows do not fit this GPU's shared memory", tile.size)
    return agreeing


def choose_tile(choices: list[Tile], rows: int, columns: int, processors: int) -> Tile:
    """The largest that is mostly filled and still leaves work for nearly every multiprocessor."""
    for tile in reversed(choices):
        programs = tiles(rows, tile.size) * tiles(columns, tile.size)
        if tile.size <= span(rows) and programs >= 0.9 * processors:
            return tile
    return choices[0]
