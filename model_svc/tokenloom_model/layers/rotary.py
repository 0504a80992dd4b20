"""Rotary position tables, built in float64 and rounded once so that every machine agrees."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import scaled_context
from tokenloom.runtime.resources import available_memory
from tokenloom_model.config import Config

_ROWS_AT_ONCE = 4096

Floats = NDArray[np.float64]
# Takes the settings, the plain frequencies and max_position_embeddings.
# Gives frequencies and an amplitude.
Scaling = Callable[[Config, Floats, int], tuple[Floats, float]]


def _plain(settings: Config, frequencies: Floats, context: int) -> tuple[Floats, float]:
    return frequencies, 1.0


def _dynamic(settings: Config, frequencies: Floats, context: int) -> tuple[Floats, float]:
    """It departs from the plain table only past the context, which no request reaches."""
    settings.number("factor")
    settings.size("original_max_position_embeddings", context)
    return frequencies, 1.0


def _linear(settings: Config, frequencies: Floats, context: int) -> tuple[Floats, float]:
    settings.size("original_max_position_embeddings", context)
    return frequencies / settings.number("factor"), 1.0


def _blend(frequencies: Floats, factor: float, kept: Floats) -> Floats:
    kept = kept.clip(0, 1)
    return frequencies * kept + frequencies / factor * (1 - kept)


def _llama3(settings: Config, frequencies: Floats, context: int) -> tuple[Floats, float]:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = frequencies * settings.size("original_max_position_embeddings", context) / math.tau
    kept = (turns - low) / max(high - low, 1e-9)
    return _blend(frequencies, settings.number("factor"), kept), 1.0


def _yarn(settings: Config, frequencies: Floats, context: int) -> tuple[Floats, float]:
    original = settings.size("original_max_position_embeddings", context)
    factor = settings.number("factor", context / original)
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * math.tau), settings.used["rope_theta"])

    first = pair_that_turns(settings.number("beta_fast", 32.0))
    last = pair_that_turns(settings.number("beta_slow", 1.0))
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs, dtype=np.float64) - first) / (last - first or 1e-3)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    above, below = settings.get("mscale", 0.0), settings.get("mscale_all_dim", 0.0)
    amplitude = gain(above) / gain(below) if above and below else gain(1)
    return _blend(frequencies, factor, kept), settings.number("attention_factor", amplitude)


_SCALINGS: dict[str, Scaling] = {
    "default": _plain,
    "dynamic": _dynamic,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}


def rotary_table(config: Config, head_dim: int, context: int) -> Tensor:
    """[positions, head_dim]: each one's cosines and then its sines. Scaling may pass `context`."""
    key = "rope_scaling" if config.optional("rope_scaling", dict) else "rope_parameters"
    values: dict[str, Any] = dict(config.optional(key, dict) or {})
    values.setdefault("rope_type", values.pop("type", "default"))
    if original := config.optional("original_max_position_embeddings", int):
        values["original_max_position_embeddings"] = original
    settings = Config(values, prefix=f"{key}.")
    theta = settings.number("rope_theta", config.number("rope_theta", 10_000.0))
    if theta <= 1:
        raise FatalError(f"config.json: rope_theta is {theta:g}, but must be above 1")
    positions = scaled_context(config.values, context)
    if positions * head_dim * 4 > available_memory() // 4:
        cause = key if positions > context else "max_position_embeddings"
        raise config.refusal(cause, "too large a rotary table for the memory")
    scaling = settings.choice("rope_type", _SCALINGS)
    plain = np.array([theta ** (-pair / head_dim) for pair in range(0, head_dim, 2)])
    frequencies, amplitude = scaling(settings, plain, context)
    for name in settings.unread():
        if (name, values[name]) != ("partial_rotary_factor", 1):
            raise settings.refusal(name, "which is not implemented")

    table = np.empty((positions, head_dim), np.float32)
    for start in range(0, positions, _ROWS_AT_ONCE):
        angles = np.outer(np.arange(start, min(start + _ROWS_AT_ONCE, positions)), frequencies)
        table[start : start + len(angles)] = np.hstack([np.cos(angles), np.sin(angles)]) * amplitude
    return torch.from_numpy(table)
