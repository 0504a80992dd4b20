"""Gives a checked request its prompt, its defaults and its grammar, for one model."""

from dataclasses import dataclass, replace
from functools import cached_property

import grpc

from tokenloom.runtime.errors import RequestError
from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway import decoding, fingerprints, limits, resuming
from tokenloom_gateway.catalog import Route
from tokenloom_gateway.dispatch.attempts import Job
from tokenloom_gateway.dispatch.registry import Registry
from tokenloom_gateway.formats.requests import Formats, check_prefill
from tokenloom_gateway.model_defaults import with_defaults
from tokenloom_gateway.prompts import Prompt, make_prompt

_ROW_BYTES, _BIAS_BYTES = 8192, 48  # Of the gateway's memory.


@dataclass(frozen=True)
class Plan:
    """A request that is ready for its rows to be made."""

    request: pb.GenerateRequest
    route: Route
    prompt: Prompt
    grammar: str

    @cached_property
    def held_bytes(self) -> int:
        tokens = len(self.prompt.ids) + resuming.received_tokens(self.request)
        row = _ROW_BYTES + len(self.grammar) + _BIAS_BYTES * len(self.request.logit_bias)
        return tokens * limits.HELD_BYTES_A_TOKEN + row * decoding.output_count(self.request)

    @property
    def fingerprint(self) -> str:
        used = self.request.model_defaults
        defaults = fingerprints.of_defaults(self.route.sampling_defaults) if used else ""
        time = self.prompt.chat.time if self.prompt.chat else ""
        return str(fingerprints.Parts(self.route.fingerprint, defaults, time))

    @property
    def text_before(self) -> list[int]:
        """A chat's new turn is a text of its own; any other answer continues its prompt."""
        if self.request.HasField("format"):  # Every byte that the grammar counted must show.
            return self.route.tokenizer.vocabulary.plain_text
        continued = self.prompt.chat and self.prompt.chat.continued
        return [] if self.request.HasField("chat") and not continued else self.prompt.ids


class Planner:
    def __init__(self, registry: Registry):
        self._registry = registry
        self._formats = Formats()

    async def plan(self, request: pb.GenerateRequest, route: Route, job: Job, time: str) -> Plan:
        prompt = await make_prompt(request, route.tokenizer, job.caller, time)
        if request.received and prompt.chat and prompt.chat.time and not time:
            raise RequestError(
                grpc.StatusCode.FAILED_PRECONDITION,
                "the chat template reads the clock, so received needs the whole fingerprint that "
                "the stream reported, with its date",
            )
        if prompt.chat and prompt.chat.continued:
            check_prefill(request)
        workers = [w.hello for w in self._registry.of_fingerprint(route.fingerprint)]
        if request.logit_bias and not all(worker.logit_bias for worker in workers):
            problem = "a model worker is of an earlier release, and would ignore logit_bias"
            raise RequestError(grpc.StatusCode.UNAVAILABLE, problem, retry_after=1.0)
        if request.model_defaults:
            length, budget = len(prompt.ids), prompt.max_new_tokens
            longest = min([route.tokenizer.context_length, *(w.cache_tokens for w in workers)])
            if open_ended := not request.HasField("max_new_tokens"):
                most = route.sampling_defaults.max_new_tokens or longest
                budget = max(min(longest - length, most), request.min_new_tokens, 1)
            request = with_defaults(request, route.sampling_defaults, length, budget)
            decoding.check_beam_settings(request)
            resuming.check_received(request)  # It may sample now, and so need its seed.
            if open_ended:
                # Each beam needs its own room, so they keep the usual limit.
                beams = max(min(prompt.max_new_tokens, budget), request.min_new_tokens)
                prompt = replace(prompt, max_new_tokens=beams if request.num_beams > 1 else budget)
        grammar = await self._formats.grammar(request, route.tokenizer, job.caller)
        return Plan(request, route, prompt, grammar)
