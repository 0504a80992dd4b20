"""The small files of a model folder, read the same way by the tokenizer and model workers."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.speech_tokens import parse_speech_tokens

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"))
SMALL_FILES = {GENERATION_CONFIG, *_TOKENIZER_SETTINGS, *_VOCABULARIES[0], *_VOCABULARIES[1]}
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_target_positions", "max_seq_len")
_LICENCE = re.compile(r"(licen[cs]e|copying|notice|use_policy)([-_][\w-]+)?(\.txt|\.md)?", re.I)


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(path.read_bytes())  # From bytes, so that a byte-order mark is fine.
    except OSError as error:
        raise FatalError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise FatalError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise FatalError(f"{path} must hold a JSON object")
    return value


def shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(name, str) and name.endswith(".safetensors") and Path(name).name == name
        for name in shards.values()
    ):
        raise FatalError(f"{index} needs a weight_map that names safetensors files beside it")
    return sorted(set(shards.values()))


def vocabulary_files(folder: Path) -> list[Path]:
    for names in _VOCABULARIES:
        if all((folder / name).is_file() for name in names):
            return [folder / name for name in names]
    raise FatalError(
        f"{folder} has no tokenizer.json; write one with "
        "transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
    )


def deciding_files(folder: Path) -> list[Path]:
    """The small files that are there and are read."""
    others = (folder / name for name in (CONFIG, GENERATION_CONFIG, *_TOKENIZER_SETTINGS))
    return [*vocabulary_files(folder), *filter(Path.is_file, others)]


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))


@dataclass(frozen=True)
class ModelCard:
    """What a gateway must know of a model besides its vocabulary."""

    context_length: int
    vocab_size: int
    start_token: int | None
    end_tokens: tuple[int, ...]
    tokenizer_hash: str  # Covers the tokenizer's files and the other fields.
    speech: SpeechTokens | None = None  # Set: the model transcribes.


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A model that also takes images or sound keeps its text half's options apart."""
    if config.get("model_type") in ("bloom", "falcon"):  # Their configs leave the context out.
        return {"max_position_embeddings": 2048} | config
    text = config.get("text_config")
    stated = {name: value for name, value in config.items() if value is not None}
    return text | stated if isinstance(text, dict) else config


def _batch_dependent_from(config: dict[str, Any]) -> list[int]:
    """Lengths past which transformers computes a row by the longest row of its batch."""
    limits = [config.get("floor_scale")] if config.get("attn_temperature_tuning") else []
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("longrope", "su"):
        limits += [each.get("original_max_position_embeddings") for each in (config, rope)]
    return [limit for limit in limits if type(limit) is int and limit > 0]


def read_card(folder: Path) -> ModelCard:
    config = _text_config(read_json(folder / CONFIG))
    generation = read_json(folder / GENERATION_CONFIG, optional=True)

    def size(*names: str) -> int:
        if not config.keys() & names:
            raise FatalError(
                f"{folder / CONFIG} has no {names[0]}: either model_type "
                f"{config.get('model_type')!r} is not an attention model that generates text, or "
                "the file must be saved again with transformers' save_pretrained"
            )
        value = next(config[name] for name in names if name in config)
        if type(value) is not int or not 0 < value < 2**31:
            raise FatalError(f"{folder / CONFIG}: {names[0]} is {value!r}, not a positive integer")
        return value

    def tokens(name: str) -> tuple[int, ...]:
        value = config.get(name) if generation.get(name) is None else generation[name]
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise FatalError(f"{folder}: {name} is {value!r}, not a token id or a list of them")
        return tuple(token for token in ids if 0 <= token < vocab_size)

    vocab_size = size("vocab_size")
    context_length = min([size(*_CONTEXT_NAMES), *_batch_dependent_from(config)])
    end_tokens = tokens("eos_token_id")
    start_token = next(iter(tokens("bos_token_id") + end_tokens), None)

    digest = hashlib.sha256(repr((context_length, vocab_size, start_token, end_tokens)).encode())
    speech = None
    if config.get("model_type") == "whisper":
        speech = parse_speech_tokens(generation, vocab_size)
        digest.update(json.dumps(vars(speech), default=sorted).encode())
    for path in [*vocabulary_files(folder), *(folder / name for name in _TOKENIZER_SETTINGS)]:
        if path.is_file():
            digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    tokenizer_hash = digest.hexdigest()[:32]
    return ModelCard(context_length, vocab_size, start_token, end_tokens, tokenizer_hash, speech)
