"""What a job does with each row: generate for it, or score it."""

import contextlib
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import grpc

from tokenloom.cli.batch.rows import Row
from tokenloom.cli.score import score_fields
from tokenloom.client.requests import GenerateOptions
from tokenloom.client.results import TokenloomError
from tokenloom.client.sync import Client

Fields = dict[str, Any]
_CHAT = ("chat", "system", "template_args")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")


def row_seed(job_seed: int, number: int) -> int:
    """Below 2**53, so that it survives JSON. Stored jobs rely on this, so it can never change."""
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{number}".encode()).digest()[:8]) >> 11


class Task(ABC):
    name: str
    prompt_field: str  # What the output calls a row's prompt.
    row_settings: Collection[str]

    def __init__(self, settings: Mapping[str, Any]):
        self.settings = settings
        # What every call is given, unless its row has a value of its own.
        self._options = {k: v for k, v in settings.items() if k in self.row_settings}

    @abstractmethod
    def try_out(self, client: Client, call: Fields) -> None:
        """Finds a fault in the job's settings once, and not for each row."""

    @abstractmethod
    def run(self, client: Client, call: Fields, number: int, row: Row) -> tuple[Fields, int]:
        """The row's answer, and how many tokens that was. `call` is for the client's method."""


class Generate(Task):
    name = "generate"
    prompt_field = "prompt"
    row_settings = GenerateOptions.__optional_keys__ - {"model", "priority", "fingerprint"}

    def try_out(self, client: Client, call: Fields) -> None:
        chat = self.settings.keys() & _CHAT
        deltas = client.stream(self._prompt("Hi") if chat else [0], **self._options, **call)
        with contextlib.closing(deltas):
            next(deltas)

    def run(self, client: Client, call: Fields, number: int, row: Row) -> tuple[Fields, int]:
        options = self._options | row.settings
        # A seed would turn a greedy row into a sampled one.
        if options.keys() & _SAMPLING or options.get("num_sequences", 1) != 1:
            options["seed"] = row.settings.get(
                "seed", row_seed(self.settings.get("seed", 0), number)
            )
        answer = client.generate(self._prompt(row.prompt), **options, **call)
        assert answer.usage
        # Each field is named here, so that one added to the client cannot change a stored format.
        outputs = [
            _present(
                o, ("text", "token_ids", "finish_reason"), ("logprobs", "alternatives", "score")
            )
            for o in answer.outputs
        ]
        fields: Fields = {"outputs": outputs}
        if answer.prompt_score:
            always = ("token_ids", "logprobs", "logprob", "perplexity")
            fields["prompt_score"] = _present(answer.prompt_score, always, ("alternatives",))
        if answer.seed is not None:
            fields["seed"] = answer.seed
        # Not cached_tokens, which depends on what ran before.
        fields["usage"] = _present(answer.usage, ("prompt_tokens", "generated_tokens"), ())
        return fields, answer.usage.generated_tokens or answer.usage.prompt_tokens

    def _prompt(self, prompt: Any) -> Any:
        if isinstance(prompt, str) and self.settings.keys() & _CHAT:
            prompt = [{"role": "user", "content": prompt}]
        is_chat = isinstance(prompt, list) and isinstance(prompt[0], dict)
        if is_chat and "system" in self.settings and prompt[0].get("role") != "system":
            return [{"role": "system", "content": self.settings["system"]}, *prompt]
        return prompt


class Score(Task):
    name = "score"
    prompt_field = "text"
    row_settings = ("context", "stride")

    def try_out(self, client: Client, call: Fields) -> None:
        client.score("", **self._options, **call)

    def run(self, client: Client, call: Fields, number: int, row: Row) -> tuple[Fields, int]:
        if not isinstance(row.prompt, str):
            raise TokenloomError(grpc.StatusCode.INVALID_ARGUMENT, "only text can be scored")
        score = client.score(row.prompt, **self._options | row.settings, **call)
        return score_fields(score, "per_token" in self.settings), len(score.token_ids)


def _present(value: object, always: tuple[str, ...], optional: tuple[str, ...]) -> Fields:
    asked = [name for name in optional if getattr(value, name) not in (None, [])]
    return {name: getattr(value, name) for name in (*always, *asked)}
