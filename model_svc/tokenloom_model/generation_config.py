"""What a text model's generation_config.json says about decoding: its defaults and its bans."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.runtime.checkpoint import ModelCard
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_files import CONFIG, GENERATION_CONFIG, has_file, origin, read_json
from tokenloom_model.decoding.rules import NO_BANS, Bans

# Older releases of transformers wrote these defaults of theirs into every config.json.
_LIBRARY_DEFAULTS = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "repetition_penalty": 1,
}
# Each table below gives the values at which a setting does nothing.
# Rules about what the model may say, which no request can ask for.
_UNIMPLEMENTED: dict[str, tuple[object, ...]] = {
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "diversity_penalty": (0,),
    "num_beam_groups": (1,),
    "forced_bos_token_id": (),
    "force_words_ids": ([],),
    "guidance_scale": (1,),
    "penalty_alpha": (0,),
    "sequence_bias": ([], {}),
    "token_healing": (False,),
    "watermarking_config": (),
}
# Filters that transformers applies only under `do_sample`.
_UNIMPLEMENTED_FILTERS: dict[str, tuple[object, ...]] = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}
# The most of each that a request may ask for.
_COUNTS = {
    "no_repeat_ngram_size": 64,
    "min_new_tokens": 2**31,
    "min_length": 2**31,
    "max_new_tokens": 2**31,
    "num_beams": 64,
}
GENERATION_SETTINGS = (
    *(*_LIBRARY_DEFAULTS, "min_p", "bad_words_ids", "begin_suppress_tokens", "suppress_tokens"),
    *(*_UNIMPLEMENTED, *_UNIMPLEMENTED_FILTERS, *_COUNTS, "length_penalty", "early_stopping"),
)


@dataclass(frozen=True)
class SamplingDefaults:
    """None: the checkpoint says nothing."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None
    min_new_tokens: int | None = None
    max_new_tokens: int | None = None
    min_length: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | None = None


def read_sampling_defaults(folder: Path) -> SamplingDefaults:
    """Also refuses the settings that would change answers and are not implemented."""
    path, settings = _read(folder)

    def refusal(name: str, why: str) -> FatalError:
        return FatalError(f"{path}: {name} is {settings[name]!r:.80}, {why}")

    def number(name: str, least: float, most: float = math.inf) -> float | None:
        if (value := settings.get(name)) is None:
            return None
        if type(value) not in (int, float) or not least <= value <= min(most, 1e38):
            allowed = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
            raise refusal(name, f"but must be a number {allowed}")
        return float(value)

    def whole(name: str, least: int, most: float = math.inf) -> int | None:
        if (value := number(name, least, most)) is not None and not value.is_integer():
            raise refusal(name, "but must be a whole number")
        return None if value is None else int(value)

    def in_effect(table: dict[str, tuple[object, ...]]) -> list[str]:
        return [name for name, idle in table.items() if settings.get(name) not in (None, *idle)]

    do_sample = settings.get("do_sample")
    if do_sample not in (None, True, False):
        raise refusal("do_sample", "but must be true or false")
    for name in in_effect(_UNIMPLEMENTED | (_UNIMPLEMENTED_FILTERS if do_sample else {})):
        raise refusal(name, "which is not implemented; remove it to run the model without it")
    counts: dict[str, Any] = {name: whole(name, 0, most) or None for name, most in _COUNTS.items()}
    if (counts["num_beams"] or 1) == 1:
        counts["num_beams"] = None
    elif do_sample:
        raise refusal("num_beams", "and beams that sample are not implemented; remove one")
    elif settings.get("early_stopping") not in (None, True, False):
        raise refusal("early_stopping", "and only true and false are implemented")
    else:
        counts["length_penalty"] = number("length_penalty", -10, 10)
        counts["early_stopping"] = bool(settings.get("early_stopping"))

    temperature, top_p = number("temperature", 0), number("top_p", 0, 1)
    top_k = whole("top_k", -1)  # vLLM turns it off with -1, and transformers with 0.
    if top_p == 0:  # transformers always keeps the best token.
        top_k, top_p = 1, None
    return SamplingDefaults(
        temperature=temperature if do_sample in (None, True) else 0.0,
        top_k=None if top_k is None else min(max(top_k, 0), 2**31 - 1),
        top_p=top_p,
        min_p=number("min_p", 0, 1),
        repetition_penalty=number("repetition_penalty", 0.01, 100),
        **counts,
    )


def read_bans(folder: Path, card: ModelCard) -> Bans:
    if card.speech or card.pooling:  # Whisper's are among its control tokens.
        return NO_BANS
    path, settings = _read(folder)

    def ids(name: str, value: object) -> tuple[int, ...]:
        if not isinstance(value, list) or not all(type(token) is int for token in value):
            raise FatalError(f"{path}: {name} has {value!r:.80}, which is not a list of token ids")
        return tuple(value)

    def known(*tokens: int) -> bool:
        return all(0 <= token < card.vocab_size for token in tokens)

    first, always = (
        ids(name, settings.get(name) or []) for name in ("begin_suppress_tokens", "suppress_tokens")
    )
    listed = settings.get("bad_words_ids") or []
    words = {ids("bad_words_ids", word) for word in (listed if type(listed) is list else [listed])}
    words -= {(), *((end,) for end in card.end_tokens)}  # As in transformers.
    sequences = sorted(word for word in words | {(token,) for token in always} if known(*word))
    return Bans(tuple(sorted(filter(known, set(first)))), tuple(sequences))


def _read(folder: Path) -> tuple[Path, dict[str, Any]]:
    """As in transformers, config.json speaks for a checkpoint that is older than the other file."""
    if has_file(path := folder / GENERATION_CONFIG):
        return origin(path), read_json(path)
    config = read_json(path := folder / CONFIG)
    return path, {k: v for k, v in config.items() if (k, v) not in _LIBRARY_DEFAULTS.items()}
