"""Registers a servicer so that bytes which are unfit to parse are bad input and not a crash."""

from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf import message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message

from tokenloom_gateway.api import wire_size
from tokenloom_gateway.api.status import Context
from tokenloom_gateway.callers import Caller, host_of
from tokenloom_gateway.slices import all_in_slices, give_way
from tokenloom_gateway.validation import marked_unfit

_HANDLERS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
_HARMLESS_BYTES = 32 << 10


async def parse(kind: type[Message], data: bytes, context: Context) -> Message:
    """What is wrong is marked in the message, so that the call's own checks report it."""
    try:
        if len(data) > _HARMLESS_BYTES:
            sender = Caller(host_of(context.peer()), context.peer())
            try:
                await all_in_slices(wire_size.count_fields(data, kind.DESCRIPTOR), sender)  # type: ignore[arg-type]
            except wire_size.CrowdedError as error:
                data = wire_size.first_field(data) + marked_unfit(str(error))
            await give_way(sender)
        return kind.FromString(data)
    except DecodeError:
        problem = f"the {kind.DESCRIPTOR.name} is not protobuf, or has text that is not UTF-8"
        return kind.FromString(marked_unfit(problem))


def _parsing(method: MethodDescriptor, answer: Callable[..., Any]) -> Callable[..., Any]:
    kind = message_factory.GetMessageClass(method.input_type)

    async def one(data: bytes, context: Context) -> Any:
        return await answer(await parse(kind, data, context), context)

    async def many(stream: AsyncIterator[bytes], context: Context) -> Any:
        return await answer((await parse(kind, data, context) async for data in stream), context)

    return many if method.client_streaming else one


def register(server: grpc.aio.Server, service: ServiceDescriptor, servicer: object) -> None:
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
