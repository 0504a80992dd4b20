"""Whisper's encoder, in pieces that a runner can spread over several steps."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.backends.activations import Activation
from tokenloom_model.backends.ops import FlatBatch, KvCache
from tokenloom_model.cache.clip import CLIP_POSITIONS
from tokenloom_model.config import Config
from tokenloom_model.layers.attention import CrossAttention
from tokenloom_model.layers.linear import Linear
from tokenloom_model.layers.mlp import Mlp
from tokenloom_model.layers.norm import LayerNorm
from tokenloom_model.models.whisper.layers import Half
from tokenloom_model.models.whisper.log_mel import LogMel, frames_with_sound
from tokenloom_model.weights.base import Scope, Stored


class EncoderBlock(NamedTuple):
    attention_norm: LayerNorm
    attention: CrossAttention
    mlp_norm: LayerNorm
    mlp: Mlp

    def write_keys(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> None:
        """Takes every position, before any is taken through the block."""
        self.attention.write(self.attention_norm(x), batch, cache)

    def __call__(self, x: Tensor, batch: FlatBatch, cache: KvCache) -> Tensor:
        """Takes any run of positions."""
        queries = self.attention.query(self.attention_norm(x))
        x = self.attention.out(self.attention(queries, batch, cache, CLIP_POSITIONS), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class WhisperEncoder:
    def __init__(self, config: Config, at: Scope):
        half, mels = Half(config, at), config.size("num_mel_bins", 80)
        self._log_mel = LogMel(mels, at.ops)
        self._convolutions = [
            Linear(at / name, 3 * channels, half.width, bias=True, stored=Stored.THREE_TAPS)
            for name, channels in (("conv1", mels), ("conv2", half.width))
        ]
        self._positions = half.positions(CLIP_POSITIONS)
        self.blocks = [
            EncoderBlock(
                half.norm(layer / "self_attn_layer_norm"),
                half.unmasked_attention(layer / "self_attn"),
                half.norm(layer / "final_layer_norm"),
                half.mlp(layer),
            )
            for layer in half.layers
        ]
        self.final_norm = half.norm(at / "layer_norm")

    def embed(self, samples: bytes) -> Tensor:
        """Returns [positions, width].

        The convolutions give the same at each position that sees only padding, except the last. So
        they take just enough of the padding for one of each, and the first is repeated.
        """
        first, second = self._convolutions
        count = min((frames_with_sound(samples) + 1) // 2 + 3, CLIP_POSITIONS)
        x = first(_neighbours(self._log_mel(samples)[: 2 * count], 1), Activation.GELU)
        zeros = self._positions.new_zeros(count, self._positions.shape[1])  # They keep it float32.
        x = second(_neighbours(x, 2), Activation.GELU, residual=zeros)
        padding = x[-2].expand(CLIP_POSITIONS - count, -1)
        return torch.cat([x[:-1], padding, x[-1:]]).add_(self._positions)


def _neighbours(frames: Tensor, stride: int) -> Tensor:
    """Every `stride`-th frame between the one before and the one after it."""
    channels = frames.shape[1]
    padded = functional.pad(frames, (0, 0, 1, 1)).flatten()
    return padded.unfold(0, 3 * channels, stride * channels).contiguous()
