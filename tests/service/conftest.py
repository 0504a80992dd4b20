import grpc
import pytest

from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub


@pytest.fixture
async def stub(address):
    """Each module says what `address` is."""
    async with grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        yield GenerationServiceStub(channel)
