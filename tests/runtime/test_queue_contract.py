"""What both queues promise, and what only Redis and Valkey do."""

import asyncio
import contextlib

import pytest
import redis

from tests.support.processes import free_port, start_redis
from tokenloom.runtime import rpc
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.queue import SLOTS, QueueError
from tokenloom.runtime.queue.embedded import EmbeddedQueue, EmbeddedQueueClient
from tokenloom.runtime.queue.redis import RedisQueue


@contextlib.asynccontextmanager
async def served_by(program):
    with contextlib.ExitStack() as stack:
        start_redis(stack, port := free_port(), program=program)
        url = f"redis://127.0.0.1:{port}"
        producer, consumer = RedisQueue(url), RedisQueue(url)
        yield producer, consumer, url
        await producer.close()
        await consumer.close()


@pytest.fixture
async def on_redis():
    async with served_by("redis-server") as sides:
        yield sides


@pytest.fixture
async def on_valkey():
    async with served_by("valkey-server") as sides:
        yield sides


@pytest.fixture
async def embedded():
    server, port = rpc.listen("127.0.0.1", 0)
    producer, consumer = EmbeddedQueue(), EmbeddedQueueClient(f"127.0.0.1:{port}")
    producer.add_to(server)
    await server.start()
    yield producer, consumer, f"127.0.0.1:{port}"
    await consumer.close()
    await server.stop(None)


SERVED = [pytest.param(name, marks=pytest.mark.integration) for name in ("on_redis", "on_valkey")]


@pytest.fixture(params=[*SERVED, "embedded"])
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


@pytest.mark.parametrize("queue", SERVED, indirect=True)
async def test_advertisements_and_every_key_expire(queue):
    producer, consumer, url = queue
    for address, seconds in [("kept", 30), ("lapsed", 0.01), ("withdrawn", 30), ("withdrawn", 0)]:
        await producer.advertise(address, seconds)
    await producer.push("a", b"batch")
    await asyncio.sleep(0.05)
    assert await consumer.gateways() == {"kept"}
    with redis.from_url(url) as client:
        assert [client.ttl(key) > 0 for key in client.scan_iter()] == [True, True]


@pytest.mark.parametrize("queue", SERVED, indirect=True)
async def test_a_secret_and_a_ticket_come_and_go_with_their_advertisement(queue):
    producer, consumer, url = queue

    async def found():
        return await consumer.secret_of("here"), await consumer.ticket_digests()

    producer.introduce("made up", "first")
    await producer.advertise("here", 30)
    assert await found() == ("made up", {"first"})
    assert await consumer.secret_of("elsewhere") is None
    with redis.from_url(url) as client:
        assert [client.ttl(key) > 0 for key in client.scan_iter()] == [True] * 3
    await producer.advertise("here", 0)
    assert await found() == (None, set())

    await producer.advertise("here", 30)
    producer.introduce(None, "second")
    await producer.advertise("here", 30)
    assert await found() == (None, {"first", "second"})


async def test_the_start_up_error_keeps_the_password_to_itself():
    queue = RedisQueue(f"redis://:hunter2@127.0.0.1:{free_port()}")
    with pytest.raises(FatalError, match=r"cannot use Redis at 127\.0\.0\.1") as caught:
        await queue.wait_until_reachable(0)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis+sentinel://127.0.0.1:1",
        "redis+sentinel:///main",
        "redis://:hun/ter2@127.0.0.1",
        "x:1",
    ],
)
def test_a_malformed_url_is_refused_without_repeating_it(url):
    with pytest.raises(FatalError, match="--redis-url must look like") as caught:
        RedisQueue(url)
    assert "ter2" not in str(caught.value)


async def test_a_call_ends_when_it_is_cancelled_at_any_moment(queue):
    _, consumer, _ = queue
    for turns in range(25):
        call = asyncio.create_task(consumer.gateways())
        for _ in range(turns):
            await asyncio.sleep(0)
        if call.cancel():
            with pytest.raises(asyncio.CancelledError):
                await call


@pytest.mark.parametrize("queue", SERVED, indirect=True)
async def test_gateways_share_slots_of_a_fixed_size_until_the_last_has_left(queue):
    one, other, url = queue
    assert await one.update_slots({0: 1, SLOTS - 1: 2**32 - 1}, [0, 5]) == [1, 0]
    assert await other.update_slots({}, [SLOTS - 1, 0]) == [2**32 - 1, 1]
    with redis.from_url(url) as store:
        key = "tokenloom:prefixes"
        assert (store.strlen(key), store.ttl(key) > 0) == (4 << 20, True)
        await one.advertise("gateway", 0)
        assert store.keys() == []
