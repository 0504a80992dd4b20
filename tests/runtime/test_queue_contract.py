"""What both queues promise, and what only Redis does."""

import asyncio

import pytest
import redis

from tests.support.processes import Deployment, free_port
from tokenloom.runtime import rpc
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.queue import QueueError
from tokenloom.runtime.queue.embedded import EmbeddedQueue, EmbeddedQueueClient
from tokenloom.runtime.queue.redis import RedisQueue


@pytest.fixture
async def on_redis():
    with Deployment() as deployment:
        deployment.redis()
        producer, consumer = RedisQueue(deployment.redis_url), RedisQueue(deployment.redis_url)
        yield producer, consumer, deployment.redis_url
        await producer.close()
        await consumer.close()


@pytest.fixture
async def embedded():
    server, port = rpc.listen("127.0.0.1", 0)
    producer, consumer = EmbeddedQueue(), EmbeddedQueueClient(f"127.0.0.1:{port}")
    producer.add_to(server)
    await server.start()
    yield producer, consumer, f"127.0.0.1:{port}"
    await consumer.close()
    await server.stop(None)


@pytest.fixture(params=["on_redis", "embedded"])
def queue(request):
    return request.getfixturevalue(request.param)


async def test_batches_come_out_in_order_and_only_for_their_fingerprint(queue):
    producer, consumer, _ = queue
    large = bytes(range(256)) * 20_000
    for fingerprint, batch in [("a", b"\x00\xff"), ("b", b"other"), ("a", large)]:
        await producer.push(fingerprint, batch)
    assert [await consumer.pop("a", 0.05) for _ in range(3)] == [b"\x00\xff", large, None]


async def test_a_batch_goes_to_one_of_the_waiting_workers(queue):
    producer, consumer, _ = queue
    pops = asyncio.gather(consumer.pop("a", 1), consumer.pop("a", 1))
    await asyncio.sleep(0.1)
    await producer.push("a", b"batch")
    assert set(await pops) == {b"batch", None}


async def test_a_batch_is_held_until_it_is_popped_or_removed(queue):
    producer, consumer, _ = queue
    for batch in (b"1", b"2", b"3"):
        await producer.push("a", batch)
    assert await producer.holds("a", b"1")
    await consumer.pop("a", 1)
    await producer.remove("a", b"2")
    await producer.remove("a", b"absent")
    assert [await producer.holds("a", batch) for batch in (b"1", b"2", b"3")] == [
        False,
        False,
        True,
    ]


async def test_workers_find_an_advertised_gateway(queue):
    producer, consumer, address = queue
    await producer.advertise(address, 10)
    assert await consumer.gateways() == {address}


@pytest.mark.parametrize("prefix", ["redis://", ""])
async def test_an_unreachable_queue_raises_queue_error(prefix):
    address = f"127.0.0.1:{free_port()}"
    consumer = (RedisQueue if prefix else EmbeddedQueueClient)(prefix + address)
    with pytest.raises(QueueError, match=address):
        await consumer.pop("a", 0.1)
    await consumer.close()


async def test_advertisements_and_every_key_expire(on_redis):
    producer, consumer, url = on_redis
    for address, seconds in [("kept", 30), ("lapsed", 0.01), ("withdrawn", 30), ("withdrawn", 0)]:
        await producer.advertise(address, seconds)
    await producer.push("a", b"batch")
    await asyncio.sleep(0.05)
    assert await consumer.gateways() == {"kept"}
    with redis.from_url(url) as client:
        assert [client.ttl(key) > 0 for key in client.scan_iter()] == [True, True]


async def test_the_start_up_error_keeps_the_password_to_itself():
    queue = RedisQueue(f"redis://:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(FatalError, match=r"cannot use Redis at 127\.0\.0\.1") as caught:
        await queue.wait_until_reachable(0)
    assert "hunter2" not in str(caught.value)
