"""Runs an order's prompts through the Generator, and sends their choices whole or as they come."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.limits import AnswerSize
from tokenloom_gateway.admission.sampling import output_count
from tokenloom_gateway.admission.slices import give_way, in_slices
from tokenloom_gateway.dispatch.attempts import Group
from tokenloom_gateway.dispatch.catalog import Route
from tokenloom_gateway.dispatch.vocabulary import Vocabulary
from tokenloom_gateway.generation import outputs
from tokenloom_gateway.generation.generator import Generator, run_list
from tokenloom_gateway.http.errors import HttpError
from tokenloom_gateway.http.logprobs import TokenNames
from tokenloom_gateway.http.parameters import StreamOptions
from tokenloom_gateway.http.reply import Pieces, Reply, json_array_of, json_object
from tokenloom_gateway.telemetry import calls

_FINISH_REASONS = {
    pb.FINISH_REASON_LENGTH: "length",
    pb.FINISH_REASON_EOS: "stop",
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
_EVENTS_AT_ONCE = 16


@dataclass(frozen=True)
class Prompt:
    request: pb.GenerateRequest
    ids: list[int]
    score: pb.TextScore
    vocabulary: Vocabulary
    names: TokenNames

    @cached_property
    def text(self) -> str:
        return self.vocabulary.decode(self.ids)


# Gives a choice's members for `json_object`: in one call, or in a stream a call for each part.
Choice = Callable[[pb.Output], dict[str, Any]]


@dataclass(frozen=True)
class Order:
    """A completion or a chat, once its parameters have been read."""

    requests: Sequence[pb.GenerateRequest]  # One for each prompt.
    names: Mapping[str, str]  # The parameters for those of their fields that are named otherwise.
    n: int  # Choices for each: its one sample that many times, all of its samples, or the best.
    streaming: StreamOptions | None
    new_choice: Callable[[Prompt], Choice]
    id_prefix: str
    kind: str  # The answer's `object`.
    echo: bool = False

    @property
    def slow_to_write(self) -> bool:
        """Whether its choices take work for each token."""
        return self.echo or self.requests[0].HasField("logprobs")

    @property
    def held_bytes(self) -> int:
        return sum(request.ByteSize() for request in self.requests)


def _has_news(output: pb.Output) -> bool:
    said = output.text or output.reasoning or output.tool_calls
    return bool(said or output.logprobs or output.finish_reason)


class Answer:
    """Choice `i` of prompt `p` has index `p * n + i`. If one prompt fails, all are cancelled."""

    def __init__(self, order: Order, generator: Generator, caller: Caller, reply: Reply):
        self._order = order
        self._generator = generator
        self._caller = caller
        self._reply = reply
        self._head: dict[str, Any] = {}
        self._usage = pb.Usage()
        self._group = Group()
        self._size = AnswerSize()
        self._echoed_characters = 0
        self._events = 0
        self._prompts: dict[int, tuple[Route, list[int]]] = {}
        self._names = cache(TokenNames)  # By vocabulary.
        self._choices: dict[int, Choice] = {}
        self._outputs: dict[int, pb.Output] = {}

    async def send(self, sequences_at_once: int) -> None:
        requests, streaming = self._order.requests, self._order.streaming
        sequences = min(sequences_at_once, self._caller.limit)
        with self._caller.keeping(self._order.held_bytes):
            await run_list(requests, self._run, sequences, self._caller)
            if not streaming:
                choices = (self._choice(*each) for each in sorted(self._outputs.items()))
                message = self._message(choices, usage=self._counts())
                await self._reply.whole_from(in_slices(message, self._caller))
                return
        if streaming.include_usage or streaming.continuous_usage_stats:
            await self._reply.event(b"".join(self._message([], usage=self._counts())))
        await self._reply.event(b"[DONE]")

    async def _run(self, index: int) -> None:
        try:
            await self._follow(self._order.requests[index], index)
        except RequestError as error:
            whose = f" (in prompt[{index}])" if len(self._order.requests) > 1 else ""
            raise HttpError.of(error, self._order.names, whose) from None

    async def _follow(self, request: pb.GenerateRequest, index: int) -> None:
        numbers = range(index * self._order.n, (index + 1) * self._order.n)
        streaming, samples = self._order.streaming, output_count(request)
        joined = [] if streaming else [outputs.Joined(pb.Output()) for _ in range(samples)]
        deltas = self._generator.stream(
            request, self._caller, partial(self._note_prompt, index), self._group
        )
        async with contextlib.aclosing(deltas):
            async for delta in deltas:
                if numbers[0] not in self._choices:
                    await self._begin(request, index, delta, numbers)
                self._usage.cached_tokens += delta.usage.cached_tokens
                copies = len(numbers) if samples == 1 else 1
                self._usage.reasoning_tokens += delta.usage.reasoning_tokens * copies
                for output in delta.outputs:
                    # One sample stands for all that would be the same.
                    standing_for = numbers if samples == 1 else numbers[output.index :][:1]
                    tokens = len(output.token_ids) * max(len(standing_for), 1)
                    self._usage.generated_tokens += tokens
                    if not streaming:
                        self._size.add_output(request, tokens)
                        joined[output.index].add(output)
                    elif _has_news(output):
                        for number in standing_for:
                            await self._send_part(number, output, streaming)
        if whole := [each.finish() for each in joined]:
            if samples > len(numbers):
                whole.sort(key=lambda output: -statistics.fmean(output.logprobs or [0]))
            self._outputs |= {number: whole[i % samples] for i, number in enumerate(numbers)}

    def _note_prompt(self, index: int, route: Route, ids: list[int]) -> None:
        """Refuses an answer that will be too large, before the model has worked on it."""
        request, n = self._order.requests[index], self._order.n
        if self._order.echo and index not in self._prompts:
            self._size.add_prompt(request, len(ids) * n)
            self._echoed_characters += route.tokenizer.vocabulary.spelt_length(ids) * n
            most = limits.MAX_DECODED_CHARACTERS
            limits.at_most("prompt", self._echoed_characters, "characters to echo", most)
        if not self._order.streaming and not self._prompts:
            self._size.expect(request, max(n, output_count(request)) * len(self._order.requests))
        self._prompts[index] = route, ids

    async def _begin(
        self, request: pb.GenerateRequest, index: int, delta: pb.GenerateResponse, numbers: range
    ) -> None:
        route, ids = self._prompts[index]
        self._usage.prompt_tokens += len(ids)
        if not self._head:
            self._head = {
                "id": f"{self._order.id_prefix}-{calls.current().id}",
                "object": self._order.kind,
                "created": int(time.time()),
                "model": route.model,
                "system_fingerprint": delta.fingerprint,
            }
        vocabulary = route.tokenizer.vocabulary
        prompt = Prompt(request, ids, delta.prompt_score, vocabulary, self._names(vocabulary))
        for number in numbers:
            self._choices[number] = self._order.new_choice(prompt)
            if self._order.streaming:  # OpenAI's libraries need a first with no token.
                await self._send_part(number, pb.Output(), self._order.streaming)

    async def _send_part(self, number: int, output: pb.Output, streaming: StreamOptions) -> None:
        usage = self._counts() if streaming.continuous_usage_stats else None
        extra = {"usage": usage} if usage or streaming.include_usage else {}
        message = self._message([self._choice(number, output)], **extra)
        if self._order.slow_to_write:
            await self._reply.event_from(in_slices(message, self._caller))
        else:
            await self._reply.event(b"".join(message))
        self._events += 1
        if self._events % _EVENTS_AT_ONCE == 0 and self._order.n > 1:
            await give_way(self._caller)

    def _choice(self, number: int, output: pb.Output) -> Pieces:
        ending = {"finish_reason": _FINISH_REASONS.get(output.finish_reason)}
        return json_object({"index": number} | self._choices[number](output) | ending)

    def _message(self, choices: Iterable[Pieces], **rest: Any) -> Pieces:
        return json_object(self._head | rest | {"choices": json_array_of(choices)})

    def _counts(self) -> dict[str, Any]:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.generated_tokens,
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
