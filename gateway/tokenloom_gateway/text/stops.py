"""Finds stop strings in generated text, holding back only what could be the start of one."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str]):
        self._stops = stops
        self._held = ""
        self.stopped = False

    def push(self, text: str, unsettled: str = "") -> str:
        """Returns the text that is safe to send. Of several matches the earliest wins.

        `unsettled` follows `text` and will be pushed again; a match that it completes counts now.
        """
        held = self._held + text
        starts = [at for stop in self._stops if (at := (held + unsettled).find(stop)) >= 0]
        if starts:
            self.stopped, self._held = True, ""
            return (held + unsettled)[: min(starts)]
        safe = next((at for at in range(len(held)) if self._could_begin(held[at:])), len(held))
        self._held = held[safe:]
        return held[:safe]

    def rest(self) -> str:
        return self._held

    def _could_begin(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
