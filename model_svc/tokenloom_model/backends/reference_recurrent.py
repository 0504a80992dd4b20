"""The recurrent operations in plain torch."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.activations import ACTIVATIONS
from tokenloom_model.backends.recurrent import DelaySpec, DeltaSpec, StateSlot, StateSpec
from tokenloom_model.cache.table import NO_BLOCK


@dataclass(frozen=True)
class _Units:
    """A layer's units in one list of blocks, which may be none."""

    cache: Tensor
    blocks: Tensor
    places: Tensor

    def read(self, *shape: int) -> Tensor:
        """[units, *shape], or zeros."""
        values = self.cache[self.blocks, self.places, : torch.Size(shape).numel()]
        return (
            torch.unflatten(values, 1, shape)
            if self.blocks[0] != NO_BLOCK
            else values.new_zeros(len(values), *shape)
        )

    def write(self, values: Tensor) -> None:
        if self.blocks[0] != NO_BLOCK:
            self.cache[self.blocks, self.places, : values[0].numel()] = values.flatten(1)


def _segments(
    spec: StateSpec, slot: StateSlot, table: Tensor
) -> Iterator[tuple[slice, _Units, _Units, _Units]]:
    """Each one's rows, source, target and log."""
    units, per_block = slot.first + torch.arange(spec.units), slot.cache.shape[1]
    for row in table.long():
        source, target, log = (
            _Units(slot.cache, blocks[units // per_block], units % per_block)
            for blocks in row[2:].chunk(3)
        )
        yield slice(*row[:2].tolist()), source, target, log


def _by_head(spec: DeltaSpec, channels: Tensor) -> Tensor:
    """From [n, channels] to [value_heads, n, each head's query, key and value]."""
    heads, keys = torch.arange(spec.value_heads), spec.key_heads * spec.key_dim
    key_heads = heads % spec.key_heads if spec.tiled else heads * spec.key_heads // len(heads)
    q, k = (
        torch.unflatten(part, 1, (-1, spec.key_dim)) for part in channels[:, : 2 * keys].chunk(2, 1)
    )
    v = torch.unflatten(channels[:, 2 * keys :], 1, (-1, spec.value_dim))
    return torch.cat([q[:, key_heads], k[:, key_heads], v], 2).transpose(0, 1)


def delta_net(
    qkv: Tensor | None, gates: Tensor | None, spec: DeltaSpec, slot: StateSlot, table: Tensor
) -> Tensor:
    heads, dims = spec.value_heads, [spec.key_dim, spec.key_dim, spec.value_dim]
    sizes = [spec.key_dim * spec.value_dim, (spec.taps - 1) * sum(dims)]
    convolution, outputs = _by_head(spec, spec.convolution), []
    for rows, source, target, log in _segments(spec, slot, table):
        if qkv is None or gates is None:
            inputs = log.read(rows.stop - rows.start, sum(dims) + 2)
        else:
            its_gates = torch.unflatten(gates[rows], 1, (2, heads)).permute(2, 0, 1)
            log.write(inputs := torch.cat([_by_head(spec, qkv[rows]), its_gates], 2))
        state, recent = torch.split(source.read(sum(sizes)), sizes, 1)
        state = torch.unflatten(state, 1, dims[1:])  # [heads, key_dim, value_dim]
        recent = recent.reshape(heads, spec.taps - 1, sum(dims))
        for token in inputs.unbind(1):
            window = torch.cat([recent, token[:, None, :-2]], 1)
            recent, (b, a) = window[:, 1:], token[:, -2:].unbind(1)
            q, k, v = torch.split(
                ACTIVATIONS[spec.activation]((window * convolution).sum(1)), dims, 1
            )
            q, k = (x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            state = (
                state * (spec.rates * functional.softplus(a + spec.time_bias)).exp()[:, None, None]
            )
            change = b.sigmoid()[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
            state = state + k[:, :, None] * change[:, None]
            outputs.append(torch.einsum("hk,hkv->hv", q * spec.key_dim**-0.5, state).flatten())
        target.write(torch.cat([state.flatten(1), recent.flatten(1)], 1))
    return torch.empty(0) if qkv is None else torch.stack(outputs)


def delay(x: Tensor | None, spec: DelaySpec, slot: StateSlot, table: Tensor) -> Tensor:
    outputs = []
    for rows, source, target, log in _segments(spec, slot, table):
        if x is None:
            inputs = log.read(rows.stop - rows.start, spec.piece)
        else:
            padded = functional.pad(x[rows], (0, -spec.width % spec.piece))
            log.write(inputs := torch.unflatten(padded, 1, (-1, spec.piece)).transpose(0, 1))
        every = torch.cat([source.read(1, spec.piece), inputs], 1)  # [units, 1 + tokens, piece]
        target.write(every[:, -1])
        outputs.append(every[:, :-1].transpose(0, 1).flatten(1)[:, : spec.width])
    return torch.empty(0) if x is None else torch.cat(outputs)
