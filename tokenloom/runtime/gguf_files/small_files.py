"""The JSON files that a GGUF file's header stands for. They exist only in memory."""

import json
import zlib
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenloom.runtime.gguf_files.config import architecture_of, read_config
from tokenloom.runtime.gguf_files.header import Header, read_header
from tokenloom.runtime.gguf_files.tokenizer import tokenizer_definition
from tokenloom.runtime.gguf_files.vocabulary import KEY, Vocabulary
from tokenloom.runtime.model_files import CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG

_SAMPLING = "general.sampling."
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_SAMPLING_NAMES |= {name: name for name in ("top_k", "top_p", "min_p")}


def small_file(path: Path, name: str) -> bytes:
    header = read_header(path)
    if name == CONFIG:
        return _encode(read_config(header))
    return zlib.decompress(_from_vocabulary(header)[name])


def _encode(value: dict[str, Any]) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()


@lru_cache(4)
def _from_vocabulary(header: Header) -> dict[str, bytes]:
    """Kept because a start reads them several times, and compressed because nothing else does."""
    architecture_of(header)  # Its refusal says more than that of an unknown tokenizer.
    vocabulary = Vocabulary(header)
    template = {"chat_template": header.optional("tokenizer.chat_template", str)}
    files = {
        TOKENIZER: tokenizer_definition(vocabulary),
        TOKENIZER_CONFIG: vocabulary.named_tokens() | template,
        GENERATION_CONFIG: _generation_config(header, vocabulary),
    }
    return {name: zlib.compress(_encode(value), level=1) for name, value in files.items()}


def _generation_config(header: Header, vocabulary: Vocabulary) -> dict[str, Any]:
    settings: dict[str, Any] = {
        name: value
        for key, name in _SAMPLING_NAMES.items()
        if (value := header.optional(_SAMPLING + key, float)) is not None
    }
    unimplemented = {"mirostat": 0, "xtc_probability": 0}  # With the values that do nothing.
    if header.get(f"{_SAMPLING}penalty_last_n", -1) == 0:
        settings.pop("repetition_penalty", None)
    elif settings.get("repetition_penalty", 1) != 1:
        unimplemented["penalty_last_n"] = -1  # The whole context.
    for name, idle in unimplemented.items():
        if header.values.get(_SAMPLING + name, idle) != idle:
            why = f"which is not implemented; set it to {idle} with gguf-set-metadata"
            raise header.refusal(_SAMPLING + name, why)
    if f"{KEY}suppress_tokens" in header.values:
        settings["suppress_tokens"] = header.numbers(f"{KEY}suppress_tokens")
    ends = vocabulary.end_tokens
    return settings | {"bos_token_id": vocabulary.roles.get("bos"), "eos_token_id": ends}
