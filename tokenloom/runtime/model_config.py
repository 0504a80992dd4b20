"""A model's config.json as transformers reads it, without transformers, which would load torch."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_files import (
    CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
    origin,
    read_json,
)

CLASS_DEFAULTS = Path(__file__).with_name("class_defaults.json")  # scripts/class_defaults.py
CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len")
_ORIGINAL = "original_max_position_embeddings"
_MOST = 2**31 - 1


def read_stated(folder: Path) -> dict[str, Any]:
    """The file's own values. Refuses a folder whose weights are not those that would be read."""
    config = read_json(folder / CONFIG)
    if (weights := config.get("transformers_weights")) not in (None, WEIGHTS, WEIGHTS_INDEX):
        raise FatalError(
            f"{folder / CONFIG}: transformers_weights is {weights!r:.80}, but only {WEIGHTS} or "
            "its shards are read; rename the file and remove the key"
        )
    return config


@cache
def _table() -> dict[str, Any]:
    return read_json(CLASS_DEFAULTS)


def class_defaults(model_type: object) -> dict[str, Any]:
    """Those of the class's values that are needed outside transformers. Empty if it is unknown."""
    return dict(_table().get(str(model_type), {}))


class TextConfig:
    """The options of the part that generates text, which a model with images keeps apart."""

    def __init__(self, folder: Path):
        self._path = origin(folder / CONFIG)
        self.stated = config = read_stated(folder)
        self._defaults = class_defaults(config.get("model_type"))
        if isinstance(text := config.get("text_config"), dict):
            self.stated = text | {k: v for k, v in config.items() if v is not None}
            text_type = text.get("model_type", self._defaults.get("text_model_type"))
            self._defaults = class_defaults(text_type) or self._defaults
        if config.get("model_type") == "bloom":  # ALiBi has no limit; it was trained on this many.
            self._defaults[CONTEXT_NAMES[0]] = 2048

    def get(self, name: str) -> Any:
        return self.stated.get(name, self._defaults.get(name))

    @property
    def vocab_size(self) -> int:
        return self._size("vocab_size")

    @property
    def context_length(self) -> int:
        length = self._size(*CONTEXT_NAMES)
        if self._defaults.get("rotary", not self._defaults):  # Other classes ignore rope_scaling.
            length = scaled_context(self.stated, length)
        return min([length, *self._batch_dependent_from()])

    def _size(self, *names: str) -> int:
        name = next((name for name in names if name in self.stated), names[0])
        if name not in self.stated and name not in self._defaults:
            raise FatalError(
                f"{self._path} has no {name}: either model_type {self.get('model_type')!r} is not "
                "an attention model that generates text, or the file must be saved again with "
                "transformers' save_pretrained"
            )
        if type(value := self.get(name)) is not int or not 0 < value <= _MOST:
            raise FatalError(f"{self._path}: {name} is {value!r}, not a positive integer")
        return value

    def _batch_dependent_from(self) -> list[int]:
        """Lengths past which transformers computes a row by the longest row of its batch."""
        limits = [self.get("floor_scale")] if self.get("attn_temperature_tuning") else []
        for rope in () if self.get("model_type") == "phi3" else _scalings(self.stated):  # Native.
            if _kind(rope) == "longrope":
                stated = [each[_ORIGINAL] for each in (self.stated, rope) if _ORIGINAL in each]
                limits += stated or [self.get(_ORIGINAL)]
        return [limit for limit in limits if type(limit) is int and limit > 0]


def scaled_context(config: Mapping[str, Any], positions: int) -> int:
    """How far rotary scaling reaches. `positions` may or may not have been raised to match it.

    Only `yarn` and `linear` lengthen the context. A `llama3` config states its full length. Past
    `positions`, `dynamic` turns each key by the length that its batch had at the time.
    """
    # Gemma 3's is linear, but its length is the scaled one already.
    is_gemma3 = str(config.get("model_type")).startswith("gemma3")
    reaches: list[float] = [positions]
    for rope in _scalings(config):
        original = config.get(_ORIGINAL) or rope.get(_ORIGINAL) or positions
        factor = rope.get("factor", 1)
        if not (type(original) is int and type(factor) in (int, float) and factor > 1):
            continue  # The model's own reading refuses what is malformed.
        stretches = _kind(rope) == "yarn" or (_kind(rope) == "linear" and not is_gemma3)
        if stretches and original <= positions:  # Otherwise someone has cut the context on purpose.
            reaches.append(original * factor)
    return int(min(max(reaches), _MOST))


def _scalings(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The rotary settings of all layers, or of each kind of layer."""
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict):
        return []
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]


def _kind(rope: Mapping[str, Any]) -> object:
    """Phi-3's older configs call longrope "su" or "yarn"."""
    kind = rope.get("rope_type", rope.get("type"))
    return "longrope" if kind == "su" or "long_factor" in rope else kind
