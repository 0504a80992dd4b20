"""The files of a model folder: their names, and which of them are read.

A GGUF file takes the place of a folder. `folder / CONFIG` is then made from its header, so small
files are reached through `has_file` and `read_file`, and named in messages by their `origin`.
"""

import json
import re
from pathlib import Path
from typing import Any

from tokenloom.runtime.errors import FatalError, fatal_os_errors

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"  # Where a model that takes images may keep it.
PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"  # It may hold the former as `feature_extractor`.
GPTQ_CONFIG = "quantize_config.json"  # These two are read if config.json names no quantisation.
AWQ_CONFIG = "quant_config.json"
MODULES = "modules.json"  # These three are sentence-transformers'.
TRANSFORMER_CONFIG = "sentence_bert_config.json"
SENTENCE_CONFIG = "config_sentence_transformers.json"
_SETTINGS = (
    *(CONFIG, GENERATION_CONFIG),
    *(TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE, PROCESSOR_TEMPLATE),
)
_VOCABULARIES = ((TOKENIZER,), ("vocab.json", "merges.txt"))
_ONLY_CHECKED = (PREPROCESSOR_CONFIG, PROCESSOR_CONFIG, GPTQ_CONFIG, AWQ_CONFIG)
SMALL_FILES = {*_SETTINGS, *_ONLY_CHECKED, *_VOCABULARIES[0], *_VOCABULARIES[1]} - {CONFIG}
SMALL_FILES |= {MODULES, TRANSFORMER_CONFIG, SENTENCE_CONFIG}
_MODULE_CONFIG = re.compile(r"\d+_\w+/config\.json")
_IN_GGUF = (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG)
TOKENIZER_FILES = {*_SETTINGS, *_VOCABULARIES[0], *_VOCABULARIES[1]} - {CONFIG, GENERATION_CONFIG}
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
_LICENCE = re.compile(r"(licen[cs]e|copying|notice|use_policy)([-_][\w-]+)?(\.txt|\.md)?", re.I)


def is_gguf(folder: Path) -> bool:
    """No other kind of file gets past `hub.fetch`."""
    return folder.is_file()


def origin(path: Path) -> Path:
    """The file on disk that a small file is, or is made from."""
    return path.parent if is_gguf(path.parent) else path


def has_file(path: Path) -> bool:
    return path.name in _IN_GGUF if is_gguf(path.parent) else path.is_file()


def read_file(path: Path) -> bytes:
    if is_gguf(path.parent) and path.name in _IN_GGUF:
        from tokenloom.runtime.gguf_files.small_files import small_file  # It loads `gguf`.

        return small_file(path.parent, path.name)
    with fatal_os_errors(f"read {path}"):
        return path.read_bytes()


def is_small_file(name: str) -> bool:
    """Whether it may be read, of a repository's files besides config.json and the weights."""
    return name in SMALL_FILES or bool(_MODULE_CONFIG.fullmatch(name))


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(read_file(path))  # From bytes, so that a byte-order mark is fine.
    except ValueError as error:
        raise FatalError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not has_file(path):
        return {}
    if not isinstance(value := read_json_value(path), dict):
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
        if all(has_file(folder / name) for name in names):
            return [folder / name for name in names]
    raise FatalError(
        f"{folder} has no tokenizer.json; write one with "
        "transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)"
    )


def deciding_files(folder: Path) -> list[Path]:
    """The small files that are there and are read."""
    return [*vocabulary_files(folder), *filter(has_file, (folder / name for name in _SETTINGS))]


def holds_adapter(folder: Path) -> bool:
    """Any one of its files counts, so that the base model never answers in its place."""
    return any((folder / name).exists() for name in ADAPTER_FILES)


def has_weights(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / WEIGHTS_INDEX).exists()


def is_licence(name: str) -> bool:
    return bool(_LICENCE.fullmatch(name))
