"""Builds a tokenizer from a model folder without transformers, which would load torch."""

from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tokenloom.runtime.checkpoint import CONFIG, read_json, vocabulary_files
from tokenloom.runtime.errors import FatalError, first_line

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(folder: Path) -> Tokenizer:
    files = vocabulary_files(folder)
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if len(files) > 1 and read_json(folder / CONFIG).get("model_type") != "gpt2":
        raise FatalError(f"{folder} needs a tokenizer.json: vocab.json is enough only for GPT-2")
    try:
        if len(files) == 1:
            tokenizer = Tokenizer.from_str(files[0].read_text(encoding="utf-8-sig"))
        else:
            tokenizer = _gpt2_tokenizer(files[0], files[1], bool(settings.get("add_prefix_space")))
        # Some checkpoints list added tokens only here.
        added = settings.get("added_tokens_decoder") or {}
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for key in sorted(added, key=int):
            if added[key]["content"] not in known:
                flags = {flag: added[key][flag] for flag in _TOKEN_FLAGS if flag in added[key]}
                tokenizer.add_tokens([AddedToken(added[key]["content"], **flags)])
    except Exception as error:  # The library raises bare Exception.
        raise FatalError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
    # A file saved after training may still carry that run's padding and truncation.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _gpt2_tokenizer(vocab: Path, merges: Path, add_prefix_space: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE.from_file(str(vocab), str(merges)))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer
