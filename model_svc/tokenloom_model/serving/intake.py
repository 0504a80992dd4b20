"""Takes batches from the queue and has their rows claimed."""

import asyncio
import contextlib
import logging
from collections import deque

from google.protobuf.message import DecodeError

from tokenloom.runtime.padding import strip_padding
from tokenloom.v1.worker_pb2 import Batch
from tokenloom_model.serving.claims import Claims
from tokenloom_model.serving.links import Links

_CLAIM_SECONDS = 0.1
_STAND_BACK_SECONDS = 3.0  # Longer than a gateway takes to push a lost batch again.
_log = logging.getLogger(__name__)


class Intake:
    def __init__(self, links: Links, claims: Claims):
        self.damaged = 0
        self._links = links
        self._claims = claims
        self._unclaimed: deque[int] = deque(maxlen=1024)

    async def take(self, entry: bytes) -> None:
        """Returns when the next entry may be popped."""
        try:
            batch = Batch.FromString(entry)
            items = list(zip(batch.rows, strip_padding(batch.prompts), strict=True))
        except (DecodeError, ValueError):
            batch, items = Batch(), []
        if not (items and batch.gateway):
            self.damaged += 1
            _log.warning(
                "Dropped a damaged queue entry of %d bytes (%d so far)", len(entry), self.damaged
            )
            return
        link = self._links.dial(batch.gateway)
        started = self._claims.accept(link, items)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLAIM_SECONDS):
                await started.wait()
        if not link.up:
            attempts = [row.attempt for row in batch.rows]
            # Pushed again, so its gateway lives but is out of reach. Let another worker have it.
            again = not set(attempts).isdisjoint(self._unclaimed)
            self._unclaimed += attempts
            await asyncio.sleep(_STAND_BACK_SECONDS if again else 0)
