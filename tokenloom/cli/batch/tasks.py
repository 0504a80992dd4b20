"""What a job does with each row: generate for it, score it or embed it."""

import contextlib
import dataclasses
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from tokenloom.cli import request_flags
from tokenloom.cli.batch import openai_requests
from tokenloom.cli.batch.pinning import other_model
from tokenloom.cli.batch.record import JobRecord
from tokenloom.cli.batch.rows import INPUT_RULES, BadRowError, Row
from tokenloom.cli.score import score_fields
from tokenloom.client.requests import GenerateOptions
from tokenloom.client.results import Generation, Model
from tokenloom.client.sync import Client

Fields = dict[str, Any]
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
# Data sets have columns of these names, which stored jobs have passed over.
JOB_OPTIONS = ("reasoning_effort", "reasoning_budget")
_CHAT = ("chat", "system", "template_args", "prefill", *JOB_OPTIONS)
_NOT_FOR_ROWS = {"model", "priority", "fingerprint", *JOB_OPTIONS, *request_flags.TOOL_OPTIONS}
_OPTIONS = GenerateOptions.__optional_keys__ - _NOT_FOR_ROWS


def row_seed(job_seed: int, number: int) -> int:
    """Below 2**53, so that it survives JSON. Stored jobs rely on this, so it can never change."""
    return int.from_bytes(hashlib.sha256(f"{job_seed}:{number}".encode()).digest()[:8]) >> 11


class Task(ABC):
    name: str
    prompt_field: str  # What the output calls a row's prompt.
    row_settings: Collection[str]
    job_options: Collection[str] = JOB_OPTIONS  # Those that no row can set.
    model_task = "generate"  # That of the models that can do it.

    def __init__(self, settings: Mapping[str, Any]):
        self.settings = settings
        # What every call is given, unless its row has a value of its own.
        own = {k: v for k, v in settings.items() if k in self.row_settings or k in self.job_options}
        self._options = openai_requests.options(own)
        self._model_name = ""
        self._date, self._rules = "", INPUT_RULES

    def begin(self, model: Model, record: JobRecord) -> None:
        self._model_name = model.name
        self._date, self._rules = record.date, record.input_rules

    def is_chat(self, row: Row) -> bool:
        return False

    def has_format(self, row: Row) -> bool:
        return False

    def _check_model(self, row: Row) -> None:
        if (named := row.settings.get("model", self._model_name)) != self._model_name:
            raise BadRowError(other_model(named, self._model_name))

    @abstractmethod
    def try_out(self, client: Client, call: Fields) -> None:
        """Finds a fault in the job's settings once, and not for each row."""

    @abstractmethod
    def run(self, client: Client, call: Fields, number: int, row: Row) -> tuple[Fields, int]:
        """The row's answer, and how many tokens that was. `call` is for the client's method."""


class Generate(Task):
    name = "generate"
    prompt_field = "prompt"
    row_settings = _OPTIONS | openai_requests.NAMES | {"prefill"}

    def is_chat(self, row: Row) -> bool:
        if isinstance(row.prompt, str):
            wrapped = self.settings.keys() & _CHAT or "prefill" in row.settings
            return bool(wrapped) and "url" not in row.settings
        return isinstance(row.prompt, list) and isinstance(row.prompt[0], dict)

    def has_format(self, row: Row) -> bool:
        return request_flags.has_format(self._options | openai_requests.options(row.settings))

    def try_out(self, client: Client, call: Fields) -> None:
        options = dict(self._options)
        if options.get("continue_final_message") and "prefill" not in options:
            options["prefill"] = "Hello"  # In place of a row's own last message.
        chat = self.settings.keys() & _CHAT or "prefill" in options
        prompt, call = self._chat("Hi", options, call) if chat else ([0], call)
        deltas = client.stream(prompt, **call | options)
        with contextlib.closing(deltas):
            next(deltas)

    def run(self, client: Client, call: Fields, number: int, row: Row) -> tuple[Fields, int]:
        options = self._options | openai_requests.options(row.settings)
        copies = 1
        if url := row.settings.get("url"):
            self._check_model(row)
            options = openai_requests.defaults(url, options) | options
        if (url or "n" in row.settings) and (copies := openai_requests.equal_samples(options)) > 1:
            options["num_sequences"] = 1
        # A seed would turn a greedy row into a sampled one.
        samples = options.keys() & _SAMPLING or options.get("model_defaults")
        samples = samples or options.get("num_sequences", 1) != 1
        if samples and "seed" not in row.settings:
            options["seed"] = row_seed(self.settings.get("seed", 0), number)
        prompt = row.prompt
        if self.is_chat(row):
            prompt, call = self._chat(prompt, options, call)
        elif options.keys() & {"prefill", "add_generation_prompt"}:
            raise BadRowError("prefill and add_generation_prompt apply only to chats")
        elif "system" in self.settings and self._rules > 1:
            raise BadRowError("--system applies only to chats, and this row is not one")
        answer = client.generate(prompt, **call | options)
        return _answer_fields(dataclasses.replace(answer, outputs=answer.outputs * copies))

    def _chat(self, prompt: Any, options: Fields, call: Fields) -> tuple[Any, Fields]:
        """The messages, and the call with the job's date. Takes what it uses out of `options`."""
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        chat = openai_requests.messages(chat)
        for message in chat:
            if self._rules > 1 and message.get("role") == "developer":
                message["role"] = "system"
        if "system" in self.settings and chat[0].get("role") != "system":
            chat.insert(0, {"role": "system", "content": self.settings["system"]})
        if prefill := options.pop("prefill", None):
            chat.append({"role": "assistant", "content": prefill})
            options["continue_final_message"] = True
        if "add_generation_prompt" in options:
            argument = {"add_generation_prompt": options.pop("add_generation_prompt")}
            options["template_args"] = (options.get("template_args") or {}) | argument
        dated = {"fingerprint": f"{call['fingerprint']}@{self._date}"} if self._date else {}
        return chat, call | dated


class Score(Task):
    name = "score"
    prompt_field = "text"
    row_settings = ("context", "stride", "cache_salt")

    def try_out(self, client: Client, call: Fields) -> None:
        client.score("", **call | self._options)

    def run(self, client: Client, call: Fields, number: int, row: Row) -> tuple[Fields, int]:
        if not isinstance(row.prompt, str):
            raise BadRowError("only text can be scored")
        score = client.score(row.prompt, **call | self._options | row.settings)
        return score_fields(score, "per_token" in self.settings), len(score.token_ids)


class Embed(Task):
    name = "embed"
    prompt_field = "text"
    row_settings = ("prompt_name", "truncate", "cache_salt")
    job_options = ("prompt", "dimensions")  # Data has columns of these names.
    model_task = "embed"

    def try_out(self, client: Client, call: Fields) -> None:
        client.embed("a", **call | self._options)

    def run(self, client: Client, call: Fields, number: int, row: Row) -> tuple[Fields, int]:
        if not isinstance(row.prompt, str) and isinstance(row.prompt[0], dict):
            raise BadRowError("only text or token ids can be embedded")
        self._check_model(row)
        found = client.embed(row.prompt, **call | self._options | row.settings)
        cut = {"truncated": True} if found.truncated else {}
        return {"embedding": found.vector, "tokens": found.tokens} | cut, found.tokens


def _answer_fields(answer: Generation) -> tuple[Fields, int]:
    assert answer.usage
    # Each field is named here, so that one added to the client cannot change a stored format.
    optional = ("logprobs", "alternatives", "score", "reasoning")
    outputs = [
        _present(o, ("text", "token_ids", "finish_reason"), optional) for o in answer.outputs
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


def _present(value: object, always: tuple[str, ...], optional: tuple[str, ...]) -> Fields:
    asked = [name for name in optional if getattr(value, name) not in (None, [], "")]
    return {name: getattr(value, name) for name in (*always, *asked)}
