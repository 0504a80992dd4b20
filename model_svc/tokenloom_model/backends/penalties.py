"""A row's `Penalties`: applied in plain torch, and packed for the kernels that give those bits."""

import struct

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.scheduling.queries import Penalties


def penalise(scores: Tensor, penalties: Penalties, position: int) -> None:
    history, prompt_length, repetition, presence, frequency, bias = penalties
    tokens = np.array(history[:position] if history else (), np.int64)
    if repetition != 1:
        ids = torch.from_numpy(tokens)  # A repeated id gets one value twice.
        old, factor = scores[ids], scores.new_tensor([repetition])
        scores[ids] = torch.where(old < 0, old * factor, old / factor)
    generated = tokens[prompt_length:] if presence or frequency else tokens[:0]
    biased = np.fromiter(bias, np.int64, len(bias))
    if len(generated) or bias:
        lowered, counts = np.unique(np.concatenate([generated, biased]), return_counts=True)
        places = lowered.searchsorted(biased)
        counts[places] -= 1
        amounts = np.where(counts > 0, presence + frequency * counts, 0.0)
        amounts[places] -= list(bias.values())
        scores[torch.from_numpy(lowered)] -= torch.from_numpy(amounts).to(scores)


def pack_penalties(penalties: Penalties) -> bytes:
    """All but the history. Amounts are doubles, so that each lowering is rounded once."""
    _, prompt_length, repetition, presence, frequency, bias = penalties
    return struct.pack(
        f"=iifdd{len(bias)}i{len(bias)}d",
        *(len(bias), prompt_length, repetition, presence, frequency, *bias, *bias.values()),
    )
