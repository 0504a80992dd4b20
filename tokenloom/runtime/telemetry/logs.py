"""The named values that go with a log line."""

import logging
from collections.abc import Mapping
from contextvars import ContextVar

Fields = Mapping[str, object]
REQUESTS = "tokenloom.requests"  # The logger that has a line for each request.

# Added to whatever the current task, or one that it starts, logs.
context: ContextVar[Fields | None] = ContextVar("log_fields", default=None)


def fields_of(record: logging.LogRecord) -> Fields:
    """A line's own fields are given as `extra={"fields": ...}`."""
    return {**(context.get() or {}), **getattr(record, "fields", {})}
