"""A GGUF file's tokens: their spellings, their kinds, and those that have a role."""

from gguf import TokenType

from tokenloom.runtime.gguf_files.header import Header, damaged

KEY = "tokenizer.ggml."
TOKENS = f"{KEY}tokens"
_MODELS = ("gpt2", "llama", "gemma4")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}  # Older files leave them unsaid.
# A file names one end token where a checkpoint lists several, so the rest go by their spellings.
_TURN_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    "<\uff5cend▁of▁sentence\uff5c>",
)
# These may be text: Qwen and Gemma have `</s>` as a tag of HTML.
_ENDS_IF_CONTROL = ("</s>", "<eos>", "<EOT>", "▁<EOT>", "[EOT]", "[EOS]")
SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
ADDED = (*SPECIAL, TokenType.USER_DEFINED)


class Vocabulary:
    def __init__(self, header: Header):
        self.header = header
        self.model = header.get(f"{KEY}model", "")
        if self.model not in _MODELS:
            supported = ", ".join(_MODELS)
            raise header.refusal(f"{KEY}model", f"which is not implemented; supported: {supported}")
        self.tokens = tokens = header.strings(TOKENS)
        self.kinds: list[int] = [TokenType.NORMAL] * len(tokens)
        if f"{KEY}token_type" in header.values:
            self.kinds = header.numbers(f"{KEY}token_type", len(tokens))
        for id_ in (id_ for id_, text in enumerate(tokens) if not text):
            tokens[id_], self.kinds[id_] = f"[PAD{id_}]", TokenType.UNUSED
        ids = {text: id_ for id_, text in enumerate(tokens)}
        if len(ids) < len(tokens):
            twice = next(text for id_, text in enumerate(tokens) if ids[text] != id_)
            raise damaged(header.path, f"it has the token {twice!r:.80} twice")

        usual = _SENTENCEPIECE_IDS if self.model == "llama" else {}
        stated = {role: self._id(name, usual.get(role)) for role, name in _ROLES.items()}
        self.roles = {role: id_ for role, id_ in stated.items() if id_ is not None}
        turn_ends = [ids[text] for text in _TURN_ENDS if text in ids]
        # Some converters mark these as text. A role may also be given to a real word, such as "!".
        for id_ in (*turn_ends, *(id_ for role, id_ in self.roles.items() if role != "pad")):
            if tokens[id_][0] + tokens[id_][-1] in ("<>", "[]") and self.kinds[id_] not in SPECIAL:
                self.kinds[id_] = TokenType.CONTROL
        others = (ids[text] for text in _ENDS_IF_CONTROL if text in ids)
        spelt = turn_ends + [id_ for id_ in others if self.kinds[id_] == TokenType.CONTROL]
        ends = (stated["eos"], self._id("eot"), self._id("eom"), *sorted(spelt))
        # gpt-oss ends each message of a turn so, its reasoning too.
        goes_on = ids.get("<|end|>") if "<|return|>" in ids else None
        self.end_tokens = [id_ for id_ in dict.fromkeys(ends) if id_ is not None and id_ != goes_on]

    def _id(self, name: str, default: int | None = None) -> int | None:
        """An id outside the vocabulary means none, as -1 does in a config."""
        id_ = self.header.optional(f"{KEY}{name}_token_id", int)
        id_ = default if id_ is None else id_
        return id_ if id_ is not None and 0 <= id_ < len(self.tokens) else None

    def named_tokens(self) -> dict[str, str]:
        """As in a tokenizer_config.json, where naming a word would make it a control token."""
        roles = self.roles.items()
        return {
            f"{role}_token": self.tokens[id_] for role, id_ in roles if self.kinds[id_] in ADDED
        }
