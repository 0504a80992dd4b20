"""A message, its events and its errors in Anthropic's shapes."""

from collections.abc import Iterator
from typing import Any

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.errors import ContextLengthError
from tokenloom_gateway.generation.generator import Generator
from tokenloom_gateway.http.blocks import Block, BlockAnswer
from tokenloom_gateway.http.errors import HttpError
from tokenloom_gateway.http.messages.request import NAMES, MessagesBody
from tokenloom_gateway.http.reply import Event, Reply, json_array_of, json_object

_STOP_REASONS = {
    pb.FINISH_REASON_LENGTH: "max_tokens",
    pb.FINISH_REASON_EOS: "end_turn",
    pb.FINISH_REASON_STOP: "stop_sequence",
    pb.FINISH_REASON_TOOL_CALLS: "tool_use",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# Some clients send a thought back only if it is signed. Nothing here needs to trust one.
_SIGNATURE = "unsigned"


def error_body(error: HttpError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    # The words by which Claude Code knows to shorten its history.
    too_long = "prompt is too long: " * (error.reason == "context_length_exceeded")
    problem: dict[str, Any] = {"type": kind, "message": f"{too_long}{error}"}
    if error.param == "thread":  # Told so, Anthropic's tool runner sends the whole history instead.
        problem["details"] = {"error_code": "thread_unsupported_request", "unsupported": ["thread"]}
    return {"type": "error", "error": problem}


class MessageAnswer(BlockAnswer):
    def __init__(self, members: dict[str, Any]):
        body = MessagesBody.read(members)
        super().__init__(body.request(), NAMES, body.stream)

    async def follow(self, generator: Generator, caller: Caller, reply: Reply) -> None:
        """`max_tokens` is required, so clients send a large one. The context then bounds it."""
        try:
            await super().follow(generator, caller, reply)
        except ContextLengthError as error:
            if error.field != "max_new_tokens":
                raise
            self.request.ClearField("max_new_tokens")
            await super().follow(generator, caller, reply)

    def begun(self) -> Iterator[Event]:
        yield {"type": "message_start", "message": self.whole()}

    def opened(self, block: Block) -> Iterator[Event]:
        empty = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grown(self, block: Block, text: str) -> Iterator[Event]:
        kind, name = _DELTAS[block.kind]
        yield _delta(block, {"type": kind, name: text})

    def closed(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self) -> Iterator[Event]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failed(self, error: HttpError) -> Iterator[Event]:
        yield error_body(error)

    def whole(self) -> dict[str, Any]:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "usage": self._usage()} | self._ending()

    def body(self) -> bytes:
        """It leaves out a call that was cut, whose input could only be shown as a whole object."""
        kept = (block for block in self.blocks if not (block.kind == "call" and block.cut))
        content = json_array_of(json_object(_content(block)) for block in kept)
        return b"".join(json_object(self.whole() | {"content": content}))

    def _ending(self) -> dict[str, Any]:
        reason = _STOP_REASONS.get(self.last.finish_reason)
        return {"stop_reason": reason, "stop_sequence": self.last.stop or None}

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _content(block: Block) -> dict[str, Any]:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    call = {"type": "tool_use", "id": block.call.id, "name": block.call.name}
    return call | {"input": iter([block.text.encode()]) if block.text else {}}  # As it was written.


def _delta(block: Block, delta: dict[str, Any]) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
