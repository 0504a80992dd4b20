"""How well an engine predicts each next token of a text that it is given whole."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Prediction:
    """Both have an entry for each token but the first."""

    logprobs: list[float]
    likeliest: list[int]


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, dtype=np.float64, keepdims=True))


def from_logits(logits: np.ndarray, ids: list[int]) -> Prediction:
    logits = logits[:-1]  # [tokens - 1, vocabulary]
    logprobs = _log_softmax(logits)[np.arange(len(logits)), ids[1:]]
    return Prediction(logprobs.tolist(), logits.argmax(1).tolist())


def perplexity(predictions: list[Prediction]) -> float:
    return float(np.exp(-np.concatenate([each.logprobs for each in predictions]).mean()))


def choices_kept(predictions: list[Prediction], reference: list[Prediction]) -> float:
    found, expected = (np.array([p.likeliest for p in each]) for each in (predictions, reference))
    return float((found == expected).mean())


@dataclass(frozen=True)
class Loss:
    """Against a reference."""

    perplexity: float
    growth: float  # Of the perplexity.
    divergence: float  # The mean Kullback-Leibler divergence from the reference, in nats.
    choices_kept: float

    @classmethod
    def of(
        cls, logits: list[np.ndarray], reference: list[np.ndarray], passages: list[list[int]]
    ) -> "Loss":
        found, expected = (list(map(from_logits, each, passages)) for each in (logits, reference))
        divergences = []
        for pair in zip(logits, reference, strict=True):
            own, true = (_log_softmax(each[:-1]) for each in pair)
            divergences.append((np.exp(true) * (true - own)).sum(1))
        growth, divergence = perplexity(found) / perplexity(expected) - 1, np.mean(divergences)
        return cls(perplexity(found), growth, float(divergence), choices_kept(found, expected))
