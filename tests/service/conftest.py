import grpc
import pytest
import torch

from tokenloom.client.requests import CHANNEL_OPTIONS
from tokenloom.v1.generation_pb2_grpc import GenerationServiceStub


@pytest.fixture
async def stub(address):
    """Each module says what `address` is."""
    async with grpc.aio.insecure_channel(address, options=CHANNEL_OPTIONS) as channel:
        yield GenerationServiceStub(channel)


@pytest.fixture
def one_thread():
    """On a busy machine torch's threads spend most of their time waiting for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
