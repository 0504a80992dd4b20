"""Streams a list of prompts over one Exchange, with a bounded number open at a time."""

from collections import deque
from collections.abc import Callable

from tokenloom.client.requests import prompts_at_once
from tokenloom.client.results import Generation, read_failure, read_generation
from tokenloom.v1 import generation_pb2 as pb


class Window:
    def __init__(
        self,
        requests: list[pb.GenerateRequest],
        send: Callable[[pb.ExchangeRequest | None], None],
        raise_errors: bool,
    ):
        """`send` must not block. It gets None after the last request."""
        self._send = send
        self._raise_errors = raise_errors
        self._unsent: deque[pb.ExchangeRequest | None] = deque(
            pb.ExchangeRequest(id=str(index), generate=request)
            for index, request in enumerate(requests)
        )
        self._unsent.append(None)
        for _ in range(prompts_at_once(requests)):
            self._send_next()

    def receive(self, response: pb.ExchangeResponse) -> Generation | None:
        if response.done:
            self._send_next()
        if response.HasField("error"):
            return read_failure(response.error, int(response.id), self._raise_errors)
        if response.HasField("delta"):
            return read_generation(response.delta, int(response.id))
        return None  # A notice about the stream itself.

    def _send_next(self) -> None:
        if self._unsent:
            self._send(self._unsent.popleft())
