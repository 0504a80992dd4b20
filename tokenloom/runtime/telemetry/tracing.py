"""Spans that name their parent by its W3C `traceparent`. Until an exporter is set, none is made."""

from collections.abc import Callable, Mapping

Attributes = Mapping[str, str | int | float]


class Span:
    """As it is, a span that is not recorded."""

    traceparent = ""  # For its children, in any process.
    trace_id = ""

    def note(self, event: str) -> None:
        pass

    def end(self, attributes: Attributes | None = None, error: str = "") -> None:
        pass


UNTRACED = Span()
_start: Callable[[str, str, bool], Span] | None = None


def export_with(start: Callable[[str, str, bool], Span]) -> None:
    global _start
    _start = start


def request_span(name: str, callers_traceparent: str) -> Span:
    """Joins the caller's trace, or starts one if it gave none or one that cannot be read."""
    return _start(name, callers_traceparent, True) if _start else UNTRACED


def child_span(name: str, traceparent: str) -> Span:
    return _start(name, traceparent, False) if _start and traceparent else UNTRACED
