"""Parses gRPC requests so that a malformed or huge one is bad input and not a crash."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc
from google.protobuf import descriptor, message_factory
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message

from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.callers import Caller, host_of
from tokenloom_gateway.admission.slices import all_in_slices, give_way
from tokenloom_gateway.admission.validation import marked_unfit
from tokenloom_gateway.api.calls import Context

_HANDLERS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
_HARMLESS_BYTES = 32 << 10
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_PAYLOAD_BYTES = 3 * limits.MAX_CALL_TEXT_BYTES  # Of text and ids. No call within limits has more.
_TEXTS = ("text", "texts", "context", "content", "prompt", "query", "documents")
_FIELDS_A_STEP = 256
_DEEPEST = 100  # As protobuf's own parser.


async def parse(kind: type[Message], data: bytes, context: Context) -> Message:
    """What is wrong is marked in the message, so that the call's own checks report it."""
    try:
        if len(data) > _HARMLESS_BYTES:
            sender = Caller(host_of(context.peer()), context.peer())
            try:
                await all_in_slices(count_fields(data, kind.DESCRIPTOR), sender)  # type: ignore[arg-type]
            except CrowdedError as error:
                data = first_field(data) + marked_unfit(str(error))
            await give_way(sender)
        return kind.FromString(data)
    except DecodeError:
        problem = f"the {kind.DESCRIPTOR.name} is not protobuf, or has text that is not UTF-8"
        return kind.FromString(marked_unfit(problem))


def _parsing(method: descriptor.MethodDescriptor, answer: Callable[..., Any]) -> Callable[..., Any]:
    kind = message_factory.GetMessageClass(method.input_type)

    async def one(data: bytes, context: Context) -> Any:
        return await answer(await parse(kind, data, context), context)

    async def many(stream: AsyncIterator[bytes], context: Context) -> Any:
        return await answer((await parse(kind, data, context) async for data in stream), context)

    return many if method.client_streaming else one


def register(
    server: grpc.aio.Server, service: descriptor.ServiceDescriptor, servicer: object
) -> None:
    handlers = {
        method.name: _HANDLERS[method.client_streaming, method.server_streaming](
            _parsing(method, getattr(servicer, method.name)),
            response_serializer=lambda message: message.SerializeToString(),
        )
        for method in service.methods
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )


class CrowdedError(Exception):
    pass


def count_fields(data: bytes, kind: Descriptor) -> Iterator[None]:
    """Counts before parsing, since two bytes can become 200 in memory.

    It works in short steps. Raises CrowdedError past the limits, and DecodeError.
    """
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
