"""Whose turn it is at work that one row could take all of: prefill, or encoding clips."""

from collections.abc import Collection, Hashable


class Turns:
    """Round robin over callers, and within a caller over its flows."""

    def __init__(self) -> None:
        self._served: dict[Hashable, float] = {}  # When each caller and flow last was.
        self._round = 0

    def begin_round(self, waiting: Collection[tuple[bytes, Hashable]]) -> None:
        """Takes the callers and flows with work. New ones go before those served just now."""
        self._round += 1
        self._served = {
            key: self._served.get(key, self._round - 1.5) for each in waiting for key in each
        }

    def order(self, caller: bytes, flow: Hashable) -> tuple[float, float]:
        """The lowest goes first."""
        return self._served[caller], self._served[flow]

    def serve(self, caller: bytes, flow: Hashable) -> None:
        self._served[caller] = self._served[flow] = self._round
