"""Rebuilds the tokenizer.json that a GGUF file's vocabulary came from."""

import re
from typing import Any

from gguf import TokenType

from tokenloom.runtime.gguf_files.pre_tokenizers import BYTE_LEVEL, PRE_TOKENIZERS
from tokenloom.runtime.gguf_files.vocabulary import ADDED, KEY, SPECIAL, Vocabulary

_MARK = "▁"  # SentencePiece's space.
_UNIMPLEMENTED = (
    *("normalizer.lowercase", "normalizer.strip_accents"),
    *("remove_extra_whitespaces", "precompiled_charsmap"),
)
# Phi-3's other added tokens take the white space after them, which a file does not record.
_PHI3_KEEPS_SPACE = ("<unk>", "<s>", "<|endoftext|>")


def tokenizer_definition(vocabulary: Vocabulary) -> dict[str, Any]:
    for name in _UNIMPLEMENTED:
        if vocabulary.header.values.get(KEY + name):
            raise vocabulary.header.refusal(KEY + name, "which is not implemented")
    build = _byte_level if vocabulary.model == "gpt2" else _sentencepiece
    return {"version": "1.0"} | build(vocabulary)


def _byte_level(vocabulary: Vocabulary) -> dict[str, Any]:
    header = vocabulary.header
    if not (pre := PRE_TOKENIZERS.get(header.get(f"{KEY}pre", ""))):
        supported = ", ".join(sorted(PRE_TOKENIZERS))
        raise header.refusal(f"{KEY}pre", f"which is not implemented; supported: {supported}")
    merges = header.strings(f"{KEY}merges")
    # A merge may make a token that was also added.
    made = {merge.replace(" ", "") for merge in merges}
    pre_tokenizer = pre.definition()
    if header.get(f"{KEY}add_space_prefix", False):
        if not pre.gpt2_words:
            raise header.refusal(f"{KEY}add_space_prefix", "which is not implemented")
        pre_tokenizer["pretokenizers"][-1]["add_prefix_space"] = True
    return {
        "added_tokens": _added_tokens(vocabulary.tokens, vocabulary.kinds),
        "normalizer": {"type": "NFC"} if header.get(f"{KEY}normalizer.nfc", pre.nfc) else None,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": _post_processor(vocabulary, pre.start_token),
        "decoder": BYTE_LEVEL,
        "model": {
            "type": "BPE",
            "ignore_merges": pre.ignore_merges,
            "vocab": _model_tokens(vocabulary.tokens, vocabulary.kinds, made),
            "merges": merges,
        },
    }


def _sentencepiece(vocabulary: Vocabulary) -> dict[str, Any]:
    header, kinds = vocabulary.header, vocabulary.kinds
    # The converter respells Gemma's runs of marks as spaces, and drops their scores.
    known = set(vocabulary.tokens)
    marked = {" " * n: _MARK * n for n in range(2, 65) if _MARK * n not in known}
    tokens = [marked.get(text, text) for text in vocabulary.tokens]
    if vocabulary.model == "gemma4":  # Its merges are listed.
        merges = [merge.partition(" ")[::2] for merge in header.strings(f"{KEY}merges")]
    else:
        merges = _merges(tokens, kinds, header.numbers(f"{KEY}scores", len(tokens)))
    added = _added_tokens(tokens, kinds)
    names = header.get("general.architecture", "") + " " + header.get("general.name", "")
    if re.search("phi-?3", names, re.I):
        for token in added:
            token["rstrip"] = token["content"] not in _PHI3_KEEPS_SPACE
    unknown = vocabulary.roles.get("unk")
    return _spaces(vocabulary) | {
        "added_tokens": added,
        "post_processor": _post_processor(vocabulary, start_token=True),
        "model": {
            "type": "BPE",
            "unk_token": None if unknown is None else tokens[unknown],
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": _model_tokens(tokens, kinds, set(map("".join, merges))),
            "merges": merges,
        },
    }


def _spaces(vocabulary: Vocabulary) -> dict[str, Any]:
    """How spaces become marks and marks spaces, and where a mark goes before a text."""
    header, key = vocabulary.header, f"{KEY}metaspace.prepend_scheme"
    prefixed, scheme = header.get(f"{KEY}add_space_prefix", True), header.optional(key, str)
    if scheme not in (None, "always", "first", "never"):
        raise header.refusal(key, "which is not implemented")
    normalizers: list[dict[str, Any]] = []
    if header.get(f"{KEY}normalizer.nfc", False):
        normalizers.append({"type": "NFC"})
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": _MARK}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if prefixed := prefixed and scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    pre_tokenizer: dict[str, Any] | None = None
    if prefixed and scheme:
        pre_tokenizer = {"type": "Metaspace", "replacement": _MARK}
        pre_tokenizer |= {"prepend_scheme": scheme, "split": False}
    else:
        normalizers += [{"type": "Prepend", "prepend": _MARK}] if prefixed else []
        normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": _MARK})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges(tokens: list[str], kinds: list[int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scored piece, the leftmost first."""
    pieces = {
        text: score
        for text, kind, score in zip(tokens, kinds, scores, strict=True)
        if kind == TokenType.NORMAL
    }
    if len(set(pieces.values())) == 1:
        # Converted without its tokenizer.model. Ids give the order, but runs of spaces are last.
        pieces = {
            text: -at if text.strip(_MARK) else -len(tokens) for at, text in enumerate(pieces)
        }
    for text, kind in zip(tokens, kinds, strict=True):
        if kind == TokenType.USER_DEFINED and not text.strip(_MARK):
            pieces[text] = float("inf")
    # Among equals, a longer left side goes first, so that a run of spaces grows from its left.
    ranked = sorted(
        (-score, -at, at - len(text), text[:at], text[at:])
        for text, score in pieces.items()
        for at in range(1, len(text))
        if text[:at] in pieces and text[at:] in pieces
    )
    return [merge[3:] for merge in ranked]


def _model_tokens(tokens: list[str], kinds: list[int], merged: set[str]) -> dict[str, int]:
    """Leaves out the padding at the end, and the added tokens that come just before it.

    Those are text, where the model's own are bytes. They get their ids by following the others.
    """
    end = len(tokens)
    while end and kinds[end - 1] == TokenType.UNUSED:
        end -= 1
    while end and kinds[end - 1] in ADDED and tokens[end - 1] not in merged:
        end -= 1
    return dict(zip(tokens, range(end), strict=False))


def _added_tokens(tokens: list[str], kinds: list[int]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": id_, "content": tokens[id_], "special": kind in SPECIAL} | flags
        for id_, kind in enumerate(kinds)
        if kind in ADDED
    ]


def _post_processor(vocabulary: Vocabulary, start_token: bool) -> dict[str, Any] | None:
    special: dict[str, Any] = {}

    def around(role: str, default: bool) -> list[dict[str, Any]]:
        if not vocabulary.header.get(f"{KEY}add_{role}_token", default):
            return []
        if (id_ := vocabulary.roles.get(role)) is None:
            raise vocabulary.header.refusal(f"{KEY}{role}_token_id", "but every text is to get it")
        text = vocabulary.tokens[id_]
        special[text] = {"id": text, "ids": [id_], "tokens": [text]}
        return [{"SpecialToken": {"id": text, "type_id": 0}}]

    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    single = [*around("bos", start_token), first, *around("eos", False)]
    template = {"single": single, "pair": [*single, second], "special_tokens": special}
    return {"type": "TemplateProcessing"} | template if special else None
