"""What the tokenizer and model workers must agree on about a model, and the hash that shows it."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tokenloom.runtime import model_files
from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom.runtime.errors import FatalError, fatal_os_errors
from tokenloom.runtime.model_config import TextConfig
from tokenloom.runtime.model_files import GENERATION_CONFIG, has_file, read_file, read_json
from tokenloom.runtime.pooling_config import Pooling, read_pooling
from tokenloom.runtime.speech_tokens import parse_speech_tokens
from tokenloom.runtime.tokenizer_loading import build_tokenizer, spellings, splits_special_tokens


@dataclass(frozen=True)
class ModelCard:
    """What a gateway must know of a model besides its vocabulary."""

    context_length: int
    vocab_size: int
    start_token: int | None
    end_tokens: tuple[int, ...]
    tokenizer_hash: str  # Covers the tokenizer's files and the other fields.
    speech: SpeechTokens | None = None  # Set: the model transcribes.
    pooling: Pooling | None = None  # Set: it embeds or reranks.


def read_card(folder: Path) -> ModelCard:
    return read_card_and_tokenizer(folder)[0]


def read_template(path: Path | None) -> str:
    """The text of a --chat-template."""
    if not path:
        return ""
    try:
        with fatal_os_errors(f"read --chat-template {path}"):
            source = path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise FatalError(f"--chat-template {path} is not UTF-8 text; save it as that") from None
    if re.match(r'\s*\{\s*"', source):
        raise FatalError(f"--chat-template {path} is JSON; give a file of the template's own text")
    if not re.search(r"\{[{%][^\0]*\bmessages\b", source):
        raise FatalError(f"--chat-template {path} is not a Jinja template that shows `messages`")
    return source


def read_card_and_tokenizer(
    folder: Path, chat_template: Path | None = None
) -> tuple[ModelCard, Tokenizer]:
    config = TextConfig(folder)
    generation = read_json(folder / GENERATION_CONFIG, optional=True)
    vocab_size, pooling = config.vocab_size, read_pooling(folder)
    context_length = pooling.length if pooling else config.context_length
    tokenizer, amendments = build_tokenizer(folder)
    is_speech = config.get("model_type") == "whisper"

    def known(ids: list[Any]) -> list[int]:
        return [token for token in ids if token is not None and 0 <= token < vocab_size]

    def named(role: str) -> list[int]:
        """Fine-tuning often changes a token in the tokenizer's files and nowhere else."""
        texts = [] if is_speech else spellings(folder, role)
        return known([tokenizer.token_to_id(text) for text in texts])

    def tokens(role: str) -> list[int]:
        name = f"{role}_id"
        if name not in generation | config.stated and (ids := named(role)):
            return ids  # The class's default may be that of another vocabulary.
        value = config.get(name) if generation.get(name) is None else generation[name]
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise FatalError(f"{folder}: {name} is {value!r}, not a token id or a list of them")
        return known(ids)

    ends = tokens("eos_token")
    for token in named("eos_token") + known(_stop_tokens(folder, generation, tokenizer)):
        if token not in ends:
            ends.append(token)
    start_token, end_tokens = next(iter(tokens("bos_token") + ends), None), tuple(ends)

    speech = parse_speech_tokens(generation, vocab_size) if is_speech else None
    facts = repr((context_length, vocab_size, start_token, end_tokens))
    facts += json.dumps(vars(speech), default=sorted) if speech else ""
    facts += "split" if splits_special_tokens(folder) else ""
    facts += json.dumps(vars(pooling)) if pooling else ""
    facts += "" if speech or pooling else read_template(chat_template)
    tokenizer_hash = _hash(folder, facts, amendments)
    card = ModelCard(
        context_length, vocab_size, start_token, end_tokens, tokenizer_hash, speech, pooling
    )
    return card, tokenizer


def _stop_tokens(folder: Path, generation: dict[str, Any], tokenizer: Tokenizer) -> list[int]:
    """A stop string that is an added token is one more end token."""
    if not (stops := generation.get("stop_strings")):
        return []
    added = {token.content: id_ for id_, token in tokenizer.get_added_tokens_decoder().items()}
    stops = stops if isinstance(stops, list) else [stops]
    for stop in stops:
        if not (isinstance(stop, str) and stop in added):
            raise FatalError(
                f"{folder / GENERATION_CONFIG}: stop_strings has {stop!r:.80}, and only added "
                "tokens are implemented there; remove it, and give it as a request's stop instead"
            )
    return [added[stop] for stop in stops]


def _hash(folder: Path, facts: str, amendments: list[AddedToken]) -> str:
    """added_tokens.json and chat_template.json count only where they say something new."""
    names = [model_files.TOKENIZER_CONFIG, model_files.SPECIAL_TOKENS, model_files.CHAT_TEMPLATE]
    settings = read_json(folder / model_files.TOKENIZER_CONFIG, optional=True)
    if not (settings.get("chat_template") or has_file(folder / model_files.CHAT_TEMPLATE)):
        names.append(model_files.PROCESSOR_TEMPLATE)
    digest = hashlib.sha256(facts.encode())
    for path in [*model_files.vocabulary_files(folder), *(folder / name for name in names)]:
        if has_file(path):
            digest.update(path.name.encode() + hashlib.sha256(read_file(path)).digest())
    for token in amendments:
        digest.update(json.dumps(token.content).encode())
    return digest.hexdigest()[:32]
