"""Which tiles a kernel may run in here, and which of them a batch takes."""

from dataclasses import dataclass, field

import torch

from tokenloom_model.backends.cuda.attention import AttentionTiles, wide_tiles
from tokenloom_model.backends.cuda.launch import span, tiles
from tokenloom_model.backends.cuda.linear import Packed, Tile
from tokenloom_model.backends.ops import AttentionSpec

# Small ones stream weights, and large ones reuse them. The first defines the answer.
TILES = (Tile(16, 2, 8), Tile(32, 4, 5), Tile(64, 4, 4), Tile(128, 8, 4))


def format_of(part: Packed) -> str:
    """Layers of one format compile alike but for their sizes."""
    if not (coding := part.coding):
        return "float weights"
    table = ("", " nonlinear", " float", " float")[coding.values]
    groups = f"{coding.subgroup} within {coding.group}" if coding.substeps else coding.group
    offsets = " with offsets" if coding.floors or coding.zeros else ""
    scales = f"{8 * coding.step_bytes}-bit scales"
    return f"{coding.bits}-bit{table} weights in groups of {groups}, {scales}{offsets}"


def shape_of(spec: AttentionSpec) -> str:
    """Likewise for attention."""
    extras = (" and a window" if spec.window else "") + ("" if spec.sinks is None else " and sinks")
    return f"attention with {spec.heads // spec.kv_heads} heads of {spec.head_dim} a key{extras}"


@dataclass
class Tiling:
    """What the self-check has not tried has every tile."""

    processors: int
    untried: tuple[Tile, ...] = TILES
    linear: dict[str, list[Tile]] = field(default_factory=dict)  # By `format_of`.
    attention: dict[str, AttentionTiles] = field(default_factory=dict)  # By `shape_of`.

    def for_linear(self, part: Packed) -> list[Tile]:
        return self.linear.get(format_of(part), list(self.untried))

    def for_attention(self, spec: AttentionSpec, dtype: torch.dtype) -> AttentionTiles:
        if kept := self.attention.get(shape_of(spec)):
            return kept
        return AttentionTiles(max(wide_tiles(spec, dtype), default=0), splits=True)

    def describe(self) -> list[str]:
        return [
            *(
                f"{name}: tiles of {', '.join(str(tile.size) for tile in kept)} rows"
                for name, kept in self.linear.items()
            ),
            *(
                f"{name}: {f'{wide} rows' if wide else 'no tile of their own'} for prompts, "
                f"keys {'split' if splits else 'not split'} between programs"
                for name, (wide, splits) in self.attention.items()
            ),
        ]


def choose_tile(choices: list[Tile], rows: int, columns: int, processors: int) -> Tile:
    """The largest that is mostly filled and still leaves work for nearly every multiprocessor."""
    for tile in reversed(choices):
        programs = tiles(rows, tile.size) * tiles(columns, tile.size)
        if tile.size <= span(rows) and programs >= 0.9 * processors:
            return tile
    return choices[0]
