"""Whisper's encoder, in pieces that a runner can spread over several steps."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.ops import Activation, FlatBatch, Ops
from tokenloom_model.config import Config
from tokenloom_model.models.whisper.layers import LayerReader
from tokenloom_model.models.whisper.log_mel import LogMel, frames_with_sound
from tokenloom_model.scheduling.clips import CLIP_POSITIONS
from tokenloom_model.weights.base import Weights


class WhisperEncoder:
    def __init__(self, config: Config, weights: Weights, ops: Ops[Any, Any]):
        read = LayerReader("encoder", config, weights, ops)
        mels = config.size("num_mel_bins", 80)
        self.attention_spec = read.attention_spec
        self.depth = len(read.layers)
        self._ops = ops
        self._log_mel = LogMel(mels, ops)
        self._convolutions = read.convolution("conv1", mels), read.convolution("conv2", read.width)
        self._positions = read.positions(CLIP_POSITIONS)
        self._attention = [read.split_attention(f"{at}.self_attn") for at in read.layers]
        self._feed_forward = [read.feed_forward(at) for at in read.layers]
        self._final_norm = read.norm("layer_norm")

    def embed(self, samples: bytes) -> Tensor:
        """Returns [positions, width].

        The convolutions give the same at each position that sees only padding, except the last. So
        they take just enough of the padding for one of each, and the first is repeated.
        """
        ops, (first, second) = self._ops, self._convolutions
        count = min((frames_with_sound(samples) + 1) // 2 + 3, CLIP_POSITIONS)
        x = ops.linear(_neighbours(self._log_mel(samples)[: 2 * count], 1), first, Activation.GELU)
        zeros = self._positions.new_zeros(count, self._positions.shape[1])  # They keep it float32.
        x = ops.linear(_neighbours(x, 2), second, Activation.GELU, residual=zeros)
        padding = x[-2].expand(CLIP_POSITIONS - count, -1)
        return torch.cat([x[:-1], padding, x[-1:]]).add_(self._positions)

    def write_keys(self, layer: int, x: Tensor, cached: Any, batch: FlatBatch) -> None:
        """Takes every position, before `forward` takes any through this layer."""
        ops, attention = self._ops, self._attention[layer]
        ops.write_cache(ops.linear(ops.layer_norm(x, *attention.norm), attention.kv), cached, batch)

    def forward(self, layer: int, x: Tensor, cached: Any, batch: FlatBatch) -> Tensor:
        """Takes any run of positions through one layer."""
        ops, attention = self._ops, self._attention[layer]
        queries = ops.linear(ops.layer_norm(x, *attention.norm), attention.query)
        mixed = ops.full_attention(queries, cached, batch, CLIP_POSITIONS)
        return self._feed_forward[layer](ops.linear(mixed, attention.out, residual=x))

    def output(self, x: Tensor) -> Tensor:
        return self._ops.layer_norm(x, *self._final_norm)


def _neighbours(frames: Tensor, stride: int) -> Tensor:
    """Every `stride`-th frame between the one before and the one after it."""
    channels = frames.shape[1]
    padded = functional.pad(frames, (0, 0, 1, 1)).flatten()
    return padded.unfold(0, 3 * channels, stride * channels).contiguous()
