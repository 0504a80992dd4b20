"""Whisper's tests of a hypothesis, and the temperatures at which it tries again."""

import zlib
from collections.abc import Sequence

from tokenloom_gateway.speech.runner import Hypothesis

_MOST_COMPRESSION = 2.4
_PART = 128  # Bytes.
_LEAST_LOGPROB = -1.0
_NOISE_LOGPROB = -1.3  # One real word, with its punctuation and timestamps, is often near -1.
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)


def compression_ratio(text: bytes) -> float:
    return len(text) / len(zlib.compress(text))


def is_repetitive(heard: Hypothesis) -> bool:
    """Whisper tests only the whole, in which real sentences can hide a loop."""
    text = heard.text
    parts = (text[start : start + _PART] for start in range(0, len(text), _PART // 4))
    return any(compression_ratio(each) > _MOST_COMPRESSION for each in (text, *parts))


def is_unlikely(heard: Hypothesis) -> bool:
    return heard.mean_logprob < _LEAST_LOGPROB


def fails(heard: Hypothesis) -> bool:
    return is_repetitive(heard) or is_unlikely(heard)


def is_silence(heard: Hypothesis, threshold: float) -> bool:
    return heard.no_speech_probability > threshold and is_unlikely(heard)


def is_noise(heard: Hypothesis, threshold: float) -> bool:
    """For a brief sound alone. A cough or a laugh gets words too, but the model doubts them."""
    doubted = heard.no_speech_probability > threshold or heard.mean_logprob < _NOISE_LOGPROB
    return doubted or is_repetitive(heard)


def temperatures_above(temperature: float) -> list[float]:
    return [each for each in _TEMPERATURES if each > temperature + 1e-3]


def least_bad(failed: Sequence[Hypothesis]) -> Hypothesis:
    """The lowest temperature's that does not repeat: a luckier sample is no nearer the truth."""
    return next((heard for heard in failed if not is_repetitive(heard)), failed[0])
