"""JSON in pieces, so that no answer has to be written, or held, all at once."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

Pieces = Iterator[bytes]
_ITEMS_A_PIECE = 16
# In ASCII, since some readers of events take U+2028 and the like for the end of a line.
_ENCODER = json.JSONEncoder(separators=(",", ":"))


def to_json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode()


def json_array(values: Iterable[Any]) -> Pieces:
    rest, opening = iter(values), b"["
    while some := list(islice(rest, _ITEMS_A_PIECE)):
        yield opening + to_json(some)[1:-1]
        opening = b","
    yield b"]" if opening == b"," else b"[]"


def json_array_of(items: Iterable[Pieces]) -> Pieces:
    yield b"["
    for index, item in enumerate(items):
        yield b"," if index else b""
        yield from item
    yield b"]"


def json_object(members: Mapping[str, Any]) -> Pieces:
    """A value that is an iterator gives its own pieces. Those members come last."""
    lazy = {name: value for name, value in members.items() if hasattr(value, "__next__")}
    head = to_json({name: value for name, value in members.items() if name not in lazy})
    yield head[:-1]
    for index, (name, pieces) in enumerate(lazy.items()):
        yield b'%b"%b":' % (b"," if index or head != b"{}" else b"", name.encode())
        yield from pieces
    yield b"}"
