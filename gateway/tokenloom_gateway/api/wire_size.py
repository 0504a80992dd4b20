"""Counts a message's fields before it is parsed: two bytes of it can become 200 in memory."""

from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from tokenloom_gateway import limits

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_PAYLOAD_BYTES = 3 * limits.MAX_CALL_TEXT_BYTES  # Of text and ids. No call within limits has more.
_TEXTS = ("text", "texts", "context", "content", "prompt")
_FIELDS_A_STEP = 256
_DEEPEST = 100  # As protobuf's own parser.


class CrowdedError(Exception):
    pass


def count_fields(data: bytes, kind: Descriptor) -> Iterator[None]:
    """In short steps. Raises CrowdedError past the limits, and DecodeError."""
    at, fields, payload = 0, 0, 0
    inside = [(kind, len(data))]
    while at < len(data):
        while at >= inside[-1][1]:
            inside.pop()
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 in _FIXED_BYTES:
            at += _FIXED_BYTES[tag & 7]
        elif tag & 7 == _DELIMITED and len(inside) <= _DEEPEST:
            size, at = _varint(data, at)
            field = inside[-1][0].fields_by_number.get(tag >> 3)
            if field and field.message_type:
                inside.append((field.message_type, at + size))
            else:
                payload += 0 if field and field.type == FieldDescriptor.TYPE_BYTES else size
                if payload > _PAYLOAD_BYTES:
                    raise CrowdedError(_too_long(field, size, kind))
                at += size
        else:
            raise DecodeError
        fields += 1
        if fields > limits.MAX_CALL_FIELDS:
            raise CrowdedError(f"the {kind.name} has over {fields - 1} fields, which is the limit")
        if fields % _FIELDS_A_STEP == 0:
            yield


def _too_long(field: FieldDescriptor | None, size: int, kind: Descriptor) -> str:
    if field and field.name in _TEXTS and size > limits.MAX_TEXT_BYTES:
        return f"{field.name} has {size} bytes; the limit is {limits.MAX_TEXT_BYTES}"
    return (
        f"the {kind.name} is too large; the limit is {limits.MAX_CALL_TOKENS} token ids and "
        f"{limits.MAX_CALL_TEXT_BYTES} bytes of text in all"
    )


def first_field(data: bytes) -> bytes:
    """If it is a short field 1, as an Exchange's id is. A refusal needs it to find its request."""
    if data[0] != 1 << 3 | _DELIMITED:
        return b""
    size, at = _varint(data, 1)
    return data[: at + size] if size <= 4 * limits.MAX_ID_CHARACTERS else b""


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise DecodeError
