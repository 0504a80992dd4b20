"""A tokenizer worker's metrics, and a span for each traced request in a batch."""

import contextlib
import time
from collections.abc import Iterator, Sequence

from tokenloom.runtime.telemetry import tracing
from tokenloom.runtime.telemetry.metrics import MODEL, Counter, Histogram
from tokenloom.v1.tokenizer_pb2 import EncodeItem

_TEXTS = Counter("tokenized_texts_total", "Texts and chats encoded.", MODEL)
_SECONDS = Histogram("tokenize_batch_seconds", "The time to encode one batch.", MODEL)


def start_series(model: str) -> None:
    _TEXTS.add(0, model)
    _SECONDS.observe(0, model, times=0)


@contextlib.contextmanager
def encoding(model: str, items: Sequence[EncodeItem]) -> Iterator[None]:
    start = time.monotonic()
    spans = [tracing.child_span("tokenize", each) for each in {item.traceparent for item in items}]
    try:
        yield
    finally:
        _TEXTS.add(len(items), model)
        _SECONDS.observe(time.monotonic() - start, model)
        for span in spans:
            span.end({"tokenloom.batch_texts": len(items)})
