"""What the engines are asked to do."""

import random
import re
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from tokenizers import Tokenizer

MODEL = "openai-community/gpt2"
SECOND_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
THREADS = 2
SCORING_BATCH = 16
_CHAT_TOPIC_TOKENS = 12
_CHAT_QUESTION = "Write a long story about this."


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    messages: list[dict[str, str]] | None = None  # Set if the text is a chat's.


@dataclass(frozen=True)
class Job:
    """Generate exactly `new_tokens` for all the prompts at once."""

    prompts: list[Prompt]
    new_tokens: int
    beams: int = 1
    sampling: dict[str, Any] = field(default_factory=dict)  # Only Tokenloom is given any.
    models: tuple[str, ...] = ("",)  # Likewise. The prompts take them in turn.


@dataclass(frozen=True)
class Request:
    arrival: float  # Seconds after the start.
    prompt: Prompt
    new_tokens: int


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray  # Mono int16 at 16 kHz.
    file: bytes  # The same, as WAV.


class Prose:
    """Passages from the reference manual that ships with Python. No two begin at one place."""

    def __init__(self, tokenizer: Tokenizer):
        paragraphs = (p for topic in topics.values() for p in topic.split("\n\n"))
        plain = [" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z][a-z]+ [^*=]{150}", p)]
        self._tokenizer = tokenizer
        self._ids = tokenizer.encode(" ".join(dict.fromkeys(plain))).ids
        self._starts = list(range(0, len(self._ids) - 1024, 3))
        random.Random(0).shuffle(self._starts)

    def take(self, tokens: int) -> Prompt:
        while True:
            if (start := self._starts.pop()) + tokens > len(self._ids):
                continue
            ids = self._ids[start : start + tokens]
            text = self._tokenizer.decode(ids)
            if self._tokenizer.encode(text).ids == ids:  # So that every engine gets the same ids.
                return Prompt(text, ids)

    def chat(self) -> Prompt:
        """In SmolLM2's template. The system message is a passage, so no two chats start alike."""
        turns = {"system": self.take(_CHAT_TOPIC_TOKENS).text, "user": _CHAT_QUESTION}
        text = "".join(f"<|im_start|>{role}\n{said}<|im_end|>\n" for role, said in turns.items())
        text += "<|im_start|>assistant\n"
        messages = [{"role": role, "content": said} for role, said in turns.items()]
        return Prompt(text, self._tokenizer.encode(text).ids, messages)

    def spread(self, count: int, tokens: int) -> list[list[int]]:
        """Passages from all over the text that do not overlap, and are the same in every run."""
        step = len(self._ids) // count
        assert step >= tokens
        return [self._ids[index * step :][:tokens] for index in range(count)]
