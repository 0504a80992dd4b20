"""What a model worker can do, and what a row needs of one. Both are sets of names.

A *task* is "generate", "score", "pool" or "transcribe". A *feature* is a field that Row has gained
since release 0.1.0, named by its path, so a new field of Row becomes one with no change here. Each
adapter is one too.
"""

from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from tokenloom.v1.worker_pb2 import Hello, Row

WORD_TIMES = "audio.align"
ADAPTER = "the adapter "  # Its fingerprint follows.
# The numbers of the fields that every worker knows, by the part of a row that has them.
_BASELINE = {
    "": {*range(1, 21), 24, 30},
    "audio": {1, 2},
    "sampling": {*range(1, 7)},
    "beams": {*range(1, 5)},
    "pooling": {1, 2},
}
FEATURES = tuple(
    f"{part}.{field.name}".lstrip(".")
    for part, known in _BASELINE.items()
    for field in (getattr(Row(), part) if part else Row()).DESCRIPTOR.fields
    if field.number not in known
)
# A worker of 0.1.0 ignores these and still gives a valid answer.
_HINTS = ("caller", "group", "audio.survey_languages", WORD_TIMES)
_REQUIRED = [name for name in FEATURES if name not in _HINTS]


def tasks_of(speech: bool, pools: bool = False) -> list[str]:
    return ["transcribe"] if speech else ["pool"] if pools else ["generate", "score"]


def offered_by(hello: Hello) -> frozenset[str]:
    """A worker of 0.1.0 announces neither tasks nor features."""
    adapters = (ADAPTER + each for each in hello.adapters.values())
    return frozenset((*(hello.tasks or tasks_of(hello.speech)), *hello.features, *adapters))


def needed_by(row: Row) -> frozenset[str]:
    task = "transcribe" if row.HasField("audio") else "generate" if row.max_new_tokens else "score"
    task = "pool" if row.HasField("pooling") else task
    adapter = [ADAPTER + row.adapter] if row.adapter else []
    return frozenset((task, *adapter, *(name for name in _REQUIRED if _is_set(row, name))))


def _is_set(row: Row, path: str) -> bool:
    part, _, name = path.rpartition(".")
    message: Any = getattr(row, part) if part else row
    has_presence = message.DESCRIPTOR.fields_by_name[name].has_presence
    return bool(message.HasField(name) if has_presence else getattr(message, name))


def unknown_field(row: Row) -> str:
    """The first that a newer gateway has set, such as "Sampling field number 7". Empty if none."""
    parts: list[Message] = [row, *(getattr(row, part) for part in _BASELINE if part)]
    for part in parts:
        if unknown := UnknownFieldSet(part):
            return f"{part.DESCRIPTOR.name} field number {unknown[0].field_number}"
    return ""
