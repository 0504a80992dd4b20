"""Joins a call to the program's current OpenTelemetry span, if the program uses that library."""

import sys


def traceparent() -> tuple[tuple[str, str], ...]:
    """Metadata for a call that starts now."""
    trace = sys.modules.get("opentelemetry.trace")
    if not trace or not (span := trace.get_current_span().get_span_context()).is_valid:
        return ()
    return (("traceparent", f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"),)
