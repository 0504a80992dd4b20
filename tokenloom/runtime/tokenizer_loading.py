"""Builds a tokenizer from a model folder without transformers, which would load torch."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

from tokenloom.runtime import model_files
from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.model_config import TextConfig
from tokenloom.runtime.model_files import SPECIAL_TOKENS, TOKENIZER_CONFIG, read_json

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# In the order in which transformers gives new ones their ids.
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_LISTED = "added_tokens_decoder"
_GPT2_END = "<|endoftext|>"


def load_tokenizer(folder: Path) -> Tokenizer:
    return build_tokenizer(folder)[0]


def build_tokenizer(folder: Path) -> tuple[Tokenizer, list[AddedToken]]:
    """Also returns its amendments: all changes but the new tokens of added_tokens_decoder."""
    files, settings = model_files.vocabulary_files(folder), read_settings(folder)
    if len(files) > 1 and read_json(folder / model_files.CONFIG).get("model_type") != "gpt2":
        raise FatalError(f"{folder} needs a tokenizer.json: vocab.json is enough only for GPT-2")
    try:
        if len(files) == 1:
            tokenizer = Tokenizer.from_str(model_files.read_file(files[0]).decode("utf-8-sig"))
        else:
            tokenizer = _gpt2_tokenizer(files[0], files[1], bool(settings.get("add_prefix_space")))
        amendments = _add_listed(tokenizer, settings) + _add_unlisted(tokenizer, settings, folder)
        amendments += _add_prefix_space(tokenizer, settings)
        if len(files) > 1:
            amendments += _surround(tokenizer, settings)
    except FatalError:
        raise
    except Exception as error:  # The library raises bare Exception.
        raise FatalError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
    # A file saved after training may still carry that run's padding and truncation.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, amendments


def _add_prefix_space(tokenizer: Tokenizer, settings: dict[str, Any]) -> list[AddedToken]:
    """GPT-2's class in transformers takes it from the settings, whatever tokenizer.json says."""
    splitter, kind = tokenizer.pre_tokenizer, str(settings.get("tokenizer_class", "GPT2"))
    wanted = settings.get("add_prefix_space") is True and kind.startswith("GPT2")
    if not (wanted and isinstance(splitter, pre_tokenizers.ByteLevel)) or splitter.add_prefix_space:
        return []
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return [AddedToken(" ")]


def read_settings(folder: Path) -> dict[str, Any]:
    """As in transformers, special_tokens_map.json counts unless the added tokens are listed."""
    settings = read_json(folder / TOKENIZER_CONFIG, optional=True)
    if _LISTED in settings:
        return settings
    return settings | read_json(folder / SPECIAL_TOKENS, optional=True)


def splits_special_tokens(folder: Path) -> bool:
    """Whether the checkpoint has the spellings of control tokens in a text read as plain text."""
    return read_settings(folder).get("split_special_tokens") is True


def spellings(folder: Path, role: str) -> list[str]:
    """What either file calls a token such as `eos_token`."""
    files = (read_json(folder / name, optional=True) for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS))
    return [text for settings in files if (text := _spelling(settings.get(role)))]


def _spelling(value: object) -> str:
    """A token is saved as its text, or as an object with its flags."""
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else ""


def _token(value: Any, **overrides: bool) -> AddedToken:
    flags = {f: value[f] for f in _TOKEN_FLAGS if f in value} if isinstance(value, dict) else {}
    return AddedToken(_spelling(value), **flags | overrides)


def _added(tokenizer: Tokenizer) -> dict[str, AddedToken]:
    return {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}


def _add_listed(tokenizer: Tokenizer, settings: dict[str, Any]) -> list[AddedToken]:
    """Returns those that the tokenizer had with other flags."""
    listed, known = settings.get(_LISTED) or {}, _added(tokenizer)
    tokens = [_token(listed[key]) for key in sorted(listed, key=int)]
    changes = [token for token in tokens if repr(token) != repr(known.get(token.content))]
    tokenizer.add_tokens(changes)
    return [token for token in changes if token.content in known]


def _add_unlisted(tokenizer: Tokenizer, settings: dict[str, Any], folder: Path) -> list[AddedToken]:
    """Those of added_tokens.json, and then the special tokens that are only named."""
    special = {_spelling(value): _token(value, special=True) for value in _special(settings)}
    ids = {} if _LISTED in settings else read_json(folder / model_files.ADDED_TOKENS, optional=True)
    tokens = {
        text: AddedToken(text, special=text in special, normalized=text not in special)
        for text in sorted(ids, key=ids.__getitem__)
    }
    tokens |= {text: token for text, token in special.items() if text not in tokens}
    known, added = _added(tokenizer), []
    for text in (text for text in tokens if text not in known):
        # A pad token is often named without a row for it in the model. It stays ordinary text.
        is_new = tokenizer.token_to_id(text) is None
        if not is_new or tokenizer.get_vocab_size() < TextConfig(folder).vocab_size:
            tokenizer.add_tokens([tokens[text]])
            added.append(tokens[text])
    return added


def _special(settings: dict[str, Any]) -> list[Any]:
    roles = [*_ROLES, *(name for name in settings if name.endswith("_token"))]
    values = [settings.get(role) for role in dict.fromkeys(roles)]
    for name in ("extra_special_tokens", "additional_special_tokens"):
        extra = settings.get(name) or []
        values += extra.values() if isinstance(extra, dict) else extra
    return [value for value in values if _spelling(value)]


def _gpt2_tokenizer(vocab: Path, merges: Path, add_prefix_space: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_GPT2_END])
    return tokenizer


def _surround(tokenizer: Tokenizer, settings: dict[str, Any]) -> list[AddedToken]:
    """Applies `add_bos_token` and `add_eos_token`, which a tokenizer.json has built in."""
    before, after = (
        [_spelling(settings.get(role)) or _GPT2_END] if settings.get(f"add_{role}") else []
        for role in ("bos_token", "eos_token")
    )
    if before or after:
        ids = [(text, tokenizer.token_to_id(text)) for text in dict.fromkeys(before + after)]
        template = [*before, "$A", *after]
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    return [AddedToken(text) for text in before + after]
