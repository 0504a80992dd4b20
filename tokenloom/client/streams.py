"""What the clients' `stream` sends and reads, across as many calls as it takes. No I/O."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from tokenloom.client import requests
from tokenloom.client.results import Generation, read_failure, read_generation, retry_hint
from tokenloom.client.retries import Retries
from tokenloom.v1 import generation_pb2 as pb

Send = Callable[[pb.ExchangeRequest | None], None]  # Must not block.


class Resumable:
    """One request, and all that has arrived of its answer."""

    def __init__(self, request: pb.GenerateRequest, prompt_index: int = 0):
        self.request = request  # At any moment, what would take the answer up from there.
        self.prompt_index = prompt_index
        self._progress: dict[int, pb.Progress] = {}

    def receive(self, delta: pb.GenerateResponse) -> Generation:
        if delta.fingerprint and self._progress:  # These were passed on from the first stream.
            delta.fingerprint = delta.request_id = ""
            delta.ClearField("seed")
        elif delta.fingerprint:
            self.request.fingerprint = delta.fingerprint
            if delta.HasField("seed"):
                self.request.seed = delta.seed
        for output in delta.outputs:
            if output.index not in self._progress:
                self._progress[output.index] = self.request.received.add(index=output.index)
            progress = self._progress[output.index]
            progress.token_ids.extend(output.token_ids)
            progress.text_bytes += len(output.text.encode())
        return read_generation(delta, self.prompt_index)


class SinglePrompt:
    method = "GenerateStream"
    pause = 0.0

    def __init__(self, request: pb.GenerateRequest, retries: Retries):
        self.done = self.call_is_spent = False
        self._resumable = Resumable(request)
        self._retries = retries

    def begin(self, send: Send, sent: Any) -> Any:
        return self._resumable.request

    def receive(self, delta: pb.GenerateResponse) -> Generation:
        self._retries.progressed()
        self.done = delta.HasField("usage")
        return self._resumable.receive(delta)


class PromptList:
    """Over one Exchange at a time, with no more open at once than the gateway will take."""

    method = "Exchange"

    def __init__(self, messages: list[pb.GenerateRequest], retries: Retries, raise_errors: bool):
        self._retries = retries
        self._raise_errors = raise_errors
        self._unsent = deque(Resumable(each, index) for index, each in enumerate(messages))
        self._open: dict[str, Resumable] = {}
        self._window = self._widest = requests.prompts_at_once(messages)
        self._refused_until = 0.0
        self._draining = False

    @property
    def done(self) -> bool:
        return not (self._open or self._unsent)

    @property
    def call_is_spent(self) -> bool:
        return not (self._open or self._draining) or self.done

    @property
    def pause(self) -> float:
        """Seconds to wait before the next call."""
        return max(self._refused_until - time.monotonic(), 0)

    def begin(self, send: Send, sent: Any) -> Any:
        """Returns the call's argument. `sent` iterates over what `send` is given."""
        self._send, self._draining = send, False
        self._unsent.extendleft(reversed(self._open.values()))
        self._open.clear()
        self._window = max(self._window, 1)
        self._fill()
        return sent

    def receive(self, response: pb.ExchangeResponse) -> Generation | None:
        # The gateway ends a draining stream once it is empty, and the rest then go to another.
        self._draining |= response.draining
        if not (resumable := self._open.get(response.id)):
            return None
        if response.done:
            del self._open[response.id]
        if not response.HasField("error"):
            self._retries.progressed()
            result = resumable.receive(response.delta)
        elif (pause := self._retries.pause_for(retry_hint(response.error))) is not None:
            self._unsent.appendleft(resumable)
            self._window, self._refused_until = len(self._open), time.monotonic() + pause
            return None
        else:
            result = read_failure(response.error, resumable.prompt_index, self._raise_errors)
        if response.done:
            self._window = min(self._window + (not self.pause), self._widest)
            self._fill()
        return result

    def _fill(self) -> None:
        while self._unsent and len(self._open) < self._window and not self._draining:
            resumable = self._unsent.popleft()
            self._open[name := str(resumable.prompt_index)] = resumable
            self._send(pb.ExchangeRequest(id=name, generate=resumable.request))


def plan(
    prompt: Any, options: requests.GenerateOptions, model: str, retries: Retries, raise_errors: bool
) -> SinglePrompt | PromptList:
    if requests.is_single(prompt):
        return SinglePrompt(requests.generate_requests([prompt], options, model)[0], retries)
    return PromptList(requests.generate_requests(prompt, options, model), retries, raise_errors)
