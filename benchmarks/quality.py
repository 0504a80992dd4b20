"""How well an engine predicts each next token of a text that it is given whole."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """Both have an entry for each token but the first."""

    logprobs: list[float]
    likeliest: list[int]


def from_logits(logits: np.ndarray, ids: list[int]) -> Prediction:
    logits = logits[:-1]  # [tokens - 1, vocabulary]
    shifted = logits - logits.max(1, keepdims=True)
    normalisers = np.log(np.exp(shifted).sum(1, dtype=np.float64))
    logprobs = shifted[np.arange(len(shifted)), ids[1:]] - normalisers
    return Prediction(logprobs.tolist(), logits.argmax(1).tolist())


def perplexity(predictions: list[Prediction]) -> float:
    return float(np.exp(-np.concatenate([each.logprobs for each in predictions]).mean()))


def choices_kept(predictions: list[Prediction], reference: list[Prediction]) -> float:
    found, expected = (np.array([p.likeliest for p in each]) for each in (predictions, reference))
    return float((found == expected).mean())
