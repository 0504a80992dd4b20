import asyncio

import grpc
import pytest

from tokenloom.v1.generation_pb2 import GenerateRequest
from tokenloom_gateway.admission.callers import Callers
from tokenloom_gateway.admission.gate import Gate
from tokenloom_gateway.api.calls import call, writer


@pytest.mark.parametrize("turns", range(4))
async def test_a_stream_that_is_cut_off_as_it_begins_still_gets_its_status(turns):
    gate, tasks = Gate(Callers({}), write_timeout=30), []

    async def handle(request, context):
        async with call(gate, context):
            tasks.append(asyncio.create_task(gate.cut_off()))
            for _ in range(turns):
                await asyncio.sleep(0)
            await writer(gate, context)(GenerateRequest())
            await asyncio.Event().wait()

    handler = grpc.unary_stream_rpc_method_handler(handle, None, GenerateRequest.SerializeToString)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("a", {"b": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            with pytest.raises(grpc.aio.AioRpcError, match="this gateway is stopping"):
                _ = [each async for each in channel.unary_stream("/a/b")(b"", timeout=10)]
    finally:
        await server.stop(None)
