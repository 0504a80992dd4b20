"""Rotary position embedding. Its tables are built in float64 and rounded once, so that every
machine agrees.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import scaled_context
from tokenloom.runtime.resources import available_memory
from tokenloom_model.backends.ops import AttentionSpec, FlatBatch, Ops
from tokenloom_model.config import Config
from tokenloom_model.weights.base import Scope

_ROWS_AT_ONCE = 4096
_STILL = 1e29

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


def _factors(settings: Config, name: str, count: int) -> list[float]:
    factors = settings.get(name, list[float]())
    if [type(each) in (int, float) and each > 0 for each in factors] != [True] * count:
        raise settings.refusal(name, f"but must be {count} positive numbers")
    return factors


def _longrope(settings: Config, frequencies: Floats, context: int) -> tuple[Floats, float]:
    """Gives two rows of frequencies: for sequences within the original length, and longer ones."""
    original = settings.size("original_max_position_embeddings")
    factors = [_factors(settings, f"{span}_factor", len(frequencies)) for span in ("short", "long")]
    factor = max(settings.number("factor", context / original), 1)
    amplitude = math.sqrt(1 + math.log(factor) / math.log(max(original, 2)))
    return frequencies / np.array(factors), settings.number("attention_factor", amplitude)


def _proportional(settings: Config, frequencies: Floats, context: int) -> tuple[Floats, float]:
    """Only the first pairs turn, at the rates that they have in a whole head."""
    if not (turning := int(settings.number("partial_rotary_factor", 1.0) * len(frequencies))):
        raise settings.refusal("partial_rotary_factor", "which leaves no pair to turn")
    return frequencies[:turning] / settings.number("factor", 1.0), 1.0


GEMMA4_SCALINGS = _SCALINGS | {"proportional": _proportional}
# Phi-3's older configs have other names for LongRoPE.
PHI3_SCALINGS = {"default": _plain} | dict.fromkeys(("longrope", "su", "yarn"), _longrope)


def rope_settings(config: Config, at: Scope, theta: float = 10_000.0) -> Config:
    """The rotary settings of a model that has one table, wherever its files keep them."""
    key = "rope_scaling" if config.optional("rope_scaling", dict) else "rope_parameters"
    values = {"rope_theta": config.number("rope_theta", theta)} | at.weights.rotary_settings()
    values |= {k: v for k, v in (config.optional(key, dict) or {}).items() if v is not None}
    if original := config.optional("original_max_position_embeddings", int):
        values["original_max_position_embeddings"] = original
    return Config(values, prefix=f"{key}.")


def turned_part(config: Config, settings: Config, head_dim: int, usual: float) -> int:
    """How many of a head's values `partial_rotary_factor` leaves to be turned."""
    share = settings.number("partial_rotary_factor", config.number("partial_rotary_factor", usual))
    if (turned := int(head_dim * share)) % 2 or not 0 < turned <= head_dim:
        raise config.refusal("partial_rotary_factor", "but must leave an even part of a head")
    return turned


class Rotary:
    def __init__(
        self,
        ops: Ops[Any, Any],
        config: Config,
        settings: Config,
        dim: int,
        scalings: Mapping[str, Scaling] = _SCALINGS,
    ):
        """Turns the leading `dim` values of each head."""
        context = config.size("max_position_embeddings")
        positions = scaled_context(config.values, context)
        frequencies, amplitude = _frequencies(settings, dim, context, scalings)
        if positions * frequencies.shape[-1] * 8 > available_memory() // 4:
            cause = settings.prefix[:-1] if positions > context else "max_position_embeddings"
            raise config.refusal(cause, "too large a rotary table for the memory")
        # With LongRoPE, the rows for a short sequence come first. See `CacheLayout`.
        self.rescale_after: int | None = None
        spans = [(positions, frequencies)]
        if frequencies.ndim == 2:
            self.rescale_after = min(settings.used["original_max_position_embeddings"], positions)
            spans = [(self.rescale_after, frequencies[0]), (positions, frequencies[1])]
        self._ops, self._gap = ops, dim // 2
        self._table = _table(spans, amplitude).to(ops.device)

    def __call__(self, qkv: Tensor, spec: AttentionSpec, batch: FlatBatch) -> None:
        """Turns the queries and keys in place."""
        heads, rows = spec.heads + spec.own_kv_heads, batch.rotary_positions
        self._ops.rotary(qkv, heads, spec.head_dim, rows, self._table, self._gap)


def _frequencies(
    settings: Config, dim: int, context: int, scalings: Mapping[str, Scaling]
) -> tuple[Floats, float]:
    if (theta := settings.number("rope_theta")) <= 1:
        raise FatalError(f"config.json: rope_theta is {theta:g}, but must be above 1")
    scaling = settings.choice("rope_type", scalings, settings.get("type", "default"))
    plain = np.array([theta ** (-pair / dim) for pair in range(0, dim, 2)])
    if "frequency_factors" in settings:  # A GGUF file has Llama 3's scaling in this form.
        factors = _factors(settings, "frequency_factors", len(plain))
        while len(factors) > 1 and factors[-1] >= _STILL:  # And Gemma 4's pairs that do not turn.
            factors = factors[:-1]
        plain = plain[: len(factors)] / factors
    scaled = scaling(settings, plain, context)
    for name in settings.unread():
        if (name, settings.values[name]) != ("partial_rotary_factor", 1):
            raise settings.refusal(name, "which is not implemented")
    return scaled


def _table(spans: list[tuple[int, Floats]], amplitude: float) -> Tensor:
    """A row for each position of each span: its cosines and then its sines."""
    table = np.empty((sum(count for count, _ in spans), 2 * len(spans[0][1])), np.float32)
    row = 0
    for count, frequencies in spans:
        for start in range(0, count, _ROWS_AT_ONCE):
            angles = np.outer(np.arange(start, min(start + _ROWS_AT_ONCE, count)), frequencies)
            table[row : row + len(angles)] = np.hstack([np.cos(angles), np.sin(angles)]) * amplitude
            row += len(angles)
    return torch.from_numpy(table)
