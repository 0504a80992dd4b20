"""/v1/completions: its parameters, and the shape of its choices."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from typing import Annotated, Any

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.sampling import output_count
from tokenloom_gateway.admission.validation import check_settings
from tokenloom_gateway.generation.outputs import Detokenizer
from tokenloom_gateway.http import fields, logprobs
from tokenloom_gateway.http.answering import Order, Prompt
from tokenloom_gateway.http.errors import HttpError, bad_value
from tokenloom_gateway.http.fields import NO, WHOLE, YES, Count, TextOr, Uint32, at_most
from tokenloom_gateway.http.parameters import NAMES, Parameters, avoid_equal_samples
from tokenloom_gateway.http.reply import json_array, json_object

_DEFAULT_TOKENS = 16
_NAMES = NAMES | {"text": "prompt", "token_ids": "prompt", "prompt_logprobs": "logprobs"}
_Ids = Annotated[list[Uint32], at_most(limits.MAX_CALL_TOKENS), WHOLE]
_Prompt = TextOr[_Ids]
_Prompts = Annotated[list[_Prompt], at_most(limits.MAX_ITEMS)]


def _is_several(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)


class CompletionBody(Parameters):
    prompt: Annotated[Annotated[_Prompts, YES] | Annotated[_Prompt, NO], fields.when(_is_several)]
    echo: bool = False
    logprobs: Count | None = None
    best_of: Count | None = None
    suffix: Annotated[Any, fields.only("")] = None


def read_order(members: dict[str, Any]) -> Order:
    null = members.get("prompt", "") is None  # It begins a new document.
    body = CompletionBody.read(members | {"prompt": ""} if null else members)
    if body.prompt == []:
        raise bad_value("prompt", "is an empty array; give a string, token ids, or a list of those")
    prompts: Any = body.prompt if _is_several(body.prompt) else [body.prompt]
    n, echo, alternatives = output_count(settings := body.settings()), body.echo, body.logprobs
    if body.best_of not in (None, n):
        _ask_for_best(settings, body.best_of or 0, body.stream)
    _check_size(prompts, min(output_count(settings), limits.MAX_SEQUENCES), echo)
    avoid_equal_samples(settings)
    if not settings.HasField("max_new_tokens"):
        settings.max_new_tokens = max(_DEFAULT_TOKENS, settings.min_new_tokens)
    if alternatives is not None:
        settings.logprobs = alternatives
        if echo:
            settings.prompt_logprobs = alternatives
    requests = [
        pb.GenerateRequest(text=prompt)
        if isinstance(prompt, str)
        else pb.GenerateRequest(token_ids=pb.TokenIds(ids=prompt))
        for prompt in prompts
    ]
    try:
        check_settings(settings)  # Once, before they are copied for each prompt.
    except RequestError as error:
        raise HttpError.of(error, _NAMES) from None
    copies = settings.ByteSize() * len(requests)
    limits.at_most("prompt", copies, "bytes of settings in all", 2 * limits.MAX_CALL_TEXT_BYTES)
    for request in requests:
        request.MergeFrom(settings)
    new_choice = partial(_Choice, echo=echo, scored=alternatives is not None)
    return Order(requests, _NAMES, n, body.streaming, new_choice, "cmpl", "text_completion", echo)


def _ask_for_best(settings: pb.GenerateRequest, best_of: int, stream: bool) -> None:
    if not output_count(settings) < best_of <= limits.MAX_SEQUENCES:
        raise bad_value("best_of", f"is {best_of}; it must be from n to {limits.MAX_SEQUENCES}")
    if stream or settings.num_beams > 1:
        raise bad_value("best_of", "ranks whole samples; it cannot go with stream or num_beams")
    settings.num_sequences, settings.logprobs = best_of, 0


def _check_size(prompts: list[str | list[int]], n: int, echo: bool) -> None:
    limits.at_most("prompt", len(prompts) * n, f"choices with n {n}", limits.MAX_ITEMS)
    copies, scope = (n, f"in all, echoed {n} times") if echo and n > 1 else (1, "in all")
    size = sum(len(prompt.encode()) for prompt in prompts if isinstance(prompt, str))
    limits.at_most("prompt", size * copies, f"bytes {scope}", limits.MAX_CALL_TEXT_BYTES)
    ids = sum(len(prompt) for prompt in prompts if isinstance(prompt, list))
    limits.at_most("prompt", ids * copies, f"token ids {scope}", limits.MAX_CALL_TOKENS)


class _Choice:
    def __init__(self, prompt: Prompt, echo: bool, scored: bool):
        self._prompt = prompt
        self._echo_next = echo
        self._scored = scored
        self._offsets: logprobs.Offsets | None = None

    def __call__(self, output: pb.Output) -> dict[str, Any]:
        echo, self._echo_next = self._echo_next, False
        before = self._prompt_text() if echo else ""
        choice: dict[str, Any] = {"text": before + output.text, "logprobs": None}
        if self._scored:
            if not self._offsets:
                detokenizer = Detokenizer(self._prompt.vocabulary, self._prompt.ids)
                self._offsets = logprobs.Offsets(detokenizer, len(before))
            columns = logprobs.columns(output, self._prompt.names)
            columns["text_offset"] = self._offsets.of(output.token_ids)
            if echo:
                columns = {k: chain(v, columns[k]) for k, v in self._prompt_columns(before).items()}
            choice["logprobs"] = json_object({k: json_array(v) for k, v in columns.items()})
        return choice

    def _prompt_text(self) -> str:
        request = self._prompt.request
        given = request.HasField("text") and not request.HasField("truncate_prompt_tokens")
        return request.text if given else self._prompt.text

    def _prompt_columns(self, text: str) -> dict[str, Iterator[Any]]:
        """Nothing comes before the first token, so it has no probability."""
        prompt = self._prompt
        first = {"tokens": prompt.names.of(prompt.ids[0])}
        rest = logprobs.columns(prompt.score, prompt.names)
        starts = islice(logprobs.Offsets(Detokenizer(prompt.vocabulary)).of(prompt.ids), 1, None)
        added = len(prompt.text) - len(text)  # By a start token that the tokenizer put in front.
        columns = {name: chain([first.get(name)], values) for name, values in rest.items()}
        return {**columns, "text_offset": chain([0], (max(at - added, 0) for at in starts))}
