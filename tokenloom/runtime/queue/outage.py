"""Rides out a queue that is down, logging once when it fails and once when it is back."""

import logging
import time

from tokenloom.runtime.queue import QueueError

_log = logging.getLogger(__name__)


class Outage:
    """Use as a `with` block around queue calls; it swallows their QueueError."""

    def __init__(self) -> None:
        self.error: QueueError | None = None
        self._since = 0.0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._since if self.error else 0.0

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, QueueError):
            if not self.error:
                self._since = time.monotonic()
                _log.warning("Waiting for the queue: %s", error)
            self.error = error
            return True
        if self.error and not error:
            _log.info("The queue is back after %.1f s", self.seconds)
            self.error = None
        return False
