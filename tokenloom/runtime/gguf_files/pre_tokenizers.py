"""How each byte-level tokenizer cuts text into words. A GGUF file holds only a name for that."""

from dataclasses import dataclass, replace
from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(digits: str, marks: bool = False) -> str:
    """With `marks`, a combining mark is a part of a word."""
    letters = r"\p{L}\p{M}" if marks else r"\p{L}"
    word = f"[{letters}]+" if marks else f"{letters}+"
    return rf"{_CONTRACTIONS}|{_LEAD}{word}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    """A capital letter after a small one begins a word."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...] = ()  # Each cuts the pieces that the one before has left.
    single_digits: bool = False
    gpt2_words: bool = False
    nfc: bool = False
    ignore_merges: bool = False  # A word that is a token is taken whole.
    start_token: bool = False  # Whether a text gets one, if the file does not say.

    def definition(self) -> dict[str, Any]:
        steps: list[dict[str, Any]] = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in self.patterns
        ]
        if self.single_digits:
            steps.append({"type": "Digits", "individual_digits": True})
        steps.append(BYTE_LEVEL | {"use_regex": self.gpt2_words})
        return {"type": "Sequence", "pretokenizers": steps}


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
_GPT4 = PreTokenizer((_words(r"\p{N}{1,3}"),))
_LLAMA3 = replace(_GPT4, ignore_merges=True, start_token=True)
_QWEN = PreTokenizer((_words(r"\p{N}"),))
_GROUPS = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling": PreTokenizer(gpt2_words=True),
    "smollm starcoder refact codeshell minerva-7b": PreTokenizer(
        single_digits=True, gpt2_words=True
    ),
    "dbrx": _GPT4,
    "llama-bpe llama3 llama-v3 midm-2.0": _LLAMA3,
    "smaug-bpe": replace(_LLAMA3, start_token=False),  # SmolLM3's.
    "qwen2 deepseek-r1-qwen": replace(_QWEN, nfc=True),
    "qwen35": PreTokenizer((_words(r"\p{N}", marks=True),), nfc=True),
    "stablelm2 kormo f2llmv2 megrez": _QWEN,
    "tekken pixtral": PreTokenizer((_cased_words(r"\p{N}"),), ignore_merges=True, start_token=True),
    "gpt-4o llama4 kanana2": PreTokenizer((_cased_words(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),)),
    "deepseek-coder": PreTokenizer(
        ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"),
        single_digits=True,
    ),
}
PRE_TOKENIZERS = {name: each for names, each in _GROUPS.items() for name in names.split()}
