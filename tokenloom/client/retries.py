"""Where one of the client's methods calls, and whether and when it tries again."""

import random
import time
from typing import Any

import grpc

from tokenloom.client.deadline import Deadline
from tokenloom.client.gateways import Gateways
from tokenloom.client.results import TokenloomError
from tokenloom.client.trace_context import traceparent
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0
_SERVED_SECONDS = 15.0  # Longer than it takes to notice that a gateway does not answer.


class Retries:
    """Tries until the deadline, or until nothing has got through for the `retry_timeout`."""

    def __init__(self, gateways: Gateways, timeout: float | None):
        self.deadline = Deadline(timeout)
        self._gateways = gateways
        self._metadata = gateways.metadata + traceparent()
        self._called, self._called_at = 0, time.monotonic()
        self._failures = 0
        self._stuck_since: float | None = None

    def call(self, method: str, request: Any, stub: type = GenerationServiceStub) -> Any:
        self._called, self._called_at = self._gateways.current, time.monotonic()
        start = getattr(self._gateways.stub(stub, self._called), method)
        return start(request, timeout=self.deadline.left, metadata=self._metadata)

    def progressed(self) -> None:
        self._gateways.reached = True
        self._failures, self._stuck_since = 0, None

    def pause_for(self, hint: float | None) -> float | None:
        """Seconds to wait after a refusal with this hint, or None to give up."""
        if hint is None or self._gateways.closed:
            return None
        now = time.monotonic()
        self._stuck_since = self._stuck_since or now
        left = self._stuck_since + self._gateways.retry_timeout - now
        if (until_deadline := self.deadline.left) is not None:
            left = min(left, until_deadline)
        # Jitter, so that callers who were refused together do not come back together.
        return min(hint * random.uniform(1, 1.5), (hint + left) / 2) if hint < left else None

    def pause_after(self, error: TokenloomError) -> float:
        """Seconds to wait after a failed call, before the next gateway is tried; or raises it."""
        if (hint := error.retry_after) is None or error.prompt_index is not None:
            raise error
        if time.monotonic() - self._called_at > _SERVED_SECONDS:
            self.progressed()  # A unary call shows no other sign that it got through.
        gateways = self._gateways
        self._failures += 1
        gateways.current = (self._called + 1) % len(gateways.channels)
        # Only a gateway gives a call an id.
        gateways.reached |= (
            bool(error.request_id) or error.code is grpc.StatusCode.RESOURCE_EXHAUSTED
        )
        if (repeats := self._failures - len(gateways.channels)) > 0:
            if not gateways.reached:  # More likely a wrong address than an outage.
                raise error
            hint = max(hint, min(_FIRST_PAUSE * repeats**2, _LONGEST_PAUSE))
        if (pause := self.pause_for(hint)) is None:
            raise error
        return pause
