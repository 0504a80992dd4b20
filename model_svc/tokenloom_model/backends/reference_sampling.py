"""The specification of a random draw. A seed must give the same tokens in every release.

The token drawn is the one with the largest scaled logit plus Gumbel noise. The noise depends only
on the seed, the sequence's index, the position and the token id, so a draw needs no state.
"""

import torch
from torch import Tensor

from tokenloom_model.scheduling.queries import SamplingParams

_WORD = 0xFFFFFFFF


def _multiply(words: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    product = words * factor  # Wraps in int64, which leaves its 64 bits right.
    return (product >> 32) & _WORD, product & _WORD


def philox(counters: Tensor, key: int) -> Tensor:
    """Philox4x32-10, by Salmon, Moraes, Dror and Shaw, on [n, 4] words held as int64."""
    a, b, c, d = counters.unbind(1)
    low, high = key & _WORD, key >> 32
    for _ in range(10):
        a_high, a_low = _multiply(a, 0xD2511F53)
        c_high, c_low = _multiply(c, 0xCD9E8D57)
        a, b, c, d = c_high ^ b ^ low, c_low, a_high ^ d ^ high, a_low
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return torch.stack([a, b, c, d], dim=1)


def gumbel_noise(draw: SamplingParams, size: int) -> Tensor:
    """Token t takes word t % 4 of the counter (t // 4, position, index, 0), keyed by the seed."""
    counters = torch.tensor([0, draw.position, draw.sequence_index, 0]).repeat(-(-size // 4), 1)
    counters[:, 0] = torch.arange(len(counters))
    uniform = (philox(counters, draw.seed).flatten()[:size].double() + 0.5) / 2**32
    return -(-uniform.log()).log()


def draw_token(logits: Tensor, draw: SamplingParams) -> int:
    """Filters in the order of transformers. Tokens that tie with the last one kept are kept."""
    peak = logits.max()
    if not peak.isfinite():
        return -1
    if draw.temperature == 0:
        return int(logits.argmax())
    scaled = (logits - peak) / draw.temperature
    kept = logits > -torch.inf
    if 0 < draw.top_k < len(logits):
        kept &= logits >= logits.topk(draw.top_k).values[-1]
    if draw.top_p < 1:
        ranked, order = logits[kept].sort(descending=True)
        mass = (scaled[kept][order].exp() * 2**40).long().cumsum(0).double()
        kept &= logits >= ranked[mass >= draw.top_p * mass[-1]][0]
    kept &= scaled.exp() >= draw.min_p
    scores = scaled + gumbel_noise(draw, len(logits)).to(logits.device)
    return int(scores.masked_fill(~kept, -torch.inf).argmax())
