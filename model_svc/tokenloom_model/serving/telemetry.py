"""What a model worker tells of itself: metrics, a span for each traced row, and its load."""

import os
import socket

from tokenloom.runtime.release import release
from tokenloom.runtime.telemetry import tracing
from tokenloom.runtime.telemetry.metrics import MODEL, Counter, Gauge
from tokenloom.v1.status_pb2 import WorkerLoad
from tokenloom_model.scheduling.rows import Event, Prefilled, Row, Update
from tokenloom_model.speculation.speculator import DraftCounts
from tokenloom_model.startup import ServedModel

_PROMPT = Counter("prompt_tokens_total", "Prompt tokens read, cached ones included.", MODEL)
_GENERATED = Counter("generation_tokens_total", "Tokens generated.", MODEL)
_QUERIES = Counter("prefix_cache_queries_total", "Prompt tokens sought in the cache.", MODEL)
_HITS = Counter("prefix_cache_hits_total", "Prompt tokens found in the cache.", MODEL)
_RESTORED = Counter(
    "prefix_cache_restored_total", "Prompt tokens read back from host memory or disk.", MODEL
)
_PREEMPTIONS = Counter(
    "num_preemptions_total", "Rows that gave up their KV cache to others.", MODEL
)
_DRAFTS = Counter("spec_decode_num_drafts_total", "Drafts checked: one a row and step.", MODEL)
_DRAFTED = Counter("spec_decode_num_draft_tokens_total", "Draft tokens checked.", MODEL)
_ACCEPTED = Counter("spec_decode_num_accepted_tokens_total", "Draft tokens accepted.", MODEL)
_GAUGES = (
    ("num_requests_running", "Rows in the running batch.", "running"),
    ("num_requests_waiting", "Rows that are not running yet.", "waiting"),
    ("kv_cache_usage_perc", "How much of the KV cache is in use, from 0 to 1.", "kv_cache_usage"),
)


class Telemetry:
    def __init__(self, model: ServedModel):
        self._model = model
        self._scheduler = model.engine.scheduler
        speculator = model.engine.speculator
        self._drafts = speculator.counts if speculator else DraftCounts()
        self._name = f"{socket.gethostname()}/{os.getpid()}"
        self._spans: dict[Row, tracing.Span] = {}
        self._sought = self._found = 0  # Prompt tokens, in the prefix cache.
        for counter in (
            _PROMPT,
            _GENERATED,
            _QUERIES,
            _HITS,
            _RESTORED,
            _PREEMPTIONS,
            _DRAFTS,
            _DRAFTED,
            _ACCEPTED,
        ):
            counter.add(0, model.name)
        for gauge in _GAUGES:
            self._declare(*gauge)

    def load(self) -> WorkerLoad:
        running, waiting = self._scheduler.counts
        blocks = self._scheduler.blocks
        return WorkerLoad(
            name=self._name,
            release=release(),
            running=running,
            waiting=waiting,
            kv_cache_usage=1 - blocks.available / blocks.size,
            kv_cache_tokens=self._scheduler.tokens_in(blocks.size),
            prefix_cache_tokens=self._scheduler.tokens_in(blocks.unused),
            prefix_cache_hit_rate=self._found / self._sought if self._sought else None,
        )

    def claimed(self, row: Row, traceparent: str) -> None:
        if (span := tracing.child_span("run", traceparent)).traceparent:
            self._spans[row] = span

    def stepped(self, events: list[Event]) -> None:
        name, generated = self._model.name, 0
        for event in events:
            if isinstance(event, Update):
                generated += len(event.choices)
            elif isinstance(event, Prefilled):
                length = len(event.row.prompt.tokens)
                _PROMPT.add(length, name)
                if self._model.prefix_cache:
                    self._sought += length
                    self._found += min(event.cached_tokens, length)
                self._spans.get(event.row, tracing.UNTRACED).note("prompt read")
        _GENERATED.add(generated, name)
        _QUERIES.values[name,], _HITS.values[name,] = self._sought, self._found
        if offloader := self._model.engine.offloader:
            _RESTORED.values[name,] = offloader.restorer.restored_tokens
        _PREEMPTIONS.values[name,] = self._scheduler.preemptions
        _DRAFTS.values[name,] = self._drafts.drafts
        _DRAFTED.values[name,] = self._drafts.tokens
        _ACCEPTED.values[name,] = self._drafts.accepted

    def released(self, row: Row) -> None:
        if span := self._spans.pop(row, None):
            span.end({"tokenloom.worker": self._name, "tokenloom.finished": row.finished})

    def _declare(self, name: str, meaning: str, field: str) -> None:
        Gauge(name, meaning, MODEL, read=lambda: {(self._model.name,): getattr(self.load(), field)})
