import asyncio

import pytest

from tokenloom.runtime.errors import RequestError, unavailable
from tokenloom.runtime.padding import pad_left
from tokenloom.v1.generation_pb2 import Chat
from tokenloom.v1.tokenizer_pb2 import EncodeItem, EncodeResponse
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.encoding import MAX_WAITING_BYTES, BatchingEncoder


class HeldCalls:
    """Stands for a tokenizer worker whose every call waits to be released."""

    def __init__(self):
        self.started = asyncio.Queue()

    async def __call__(self, items):
        release = asyncio.get_running_loop().create_future()
        self.started.put_nowait(([item.text for item in items], release))
        await release
        rows = [list(item.text.encode()) for item in items]
        return EncodeResponse(ids=pad_left(rows), full_lengths=map(len, rows))


def start(encoder, text, caller="a"):
    return asyncio.create_task(encoder.encode(EncodeItem(text=text), Caller(caller)))


async def test_what_arrives_during_a_call_forms_the_next_batch():
    encoder = BatchingEncoder(calls := HeldCalls())
    first = start(encoder, "a")
    texts, release = await calls.started.get()
    assert texts == ["a"]
    later = [start(encoder, text) for text in ("bc", "gone", "d")]
    await asyncio.sleep(0)
    later[1].cancel()
    release.set_result(None)
    assert (await first).ids.tolist() == [97]
    texts, release = await calls.started.get()
    assert texts == ["bc", "d"]
    release.set_result(None)
    assert [(await later[0]).ids.tolist(), (await later[2]).ids.tolist()] == [[98, 99], [100]]


async def test_a_failed_call_fails_those_behind_it_and_the_line_recovers():
    encoder = BatchingEncoder(calls := HeldCalls())
    first = start(encoder, "a")
    _, release = await calls.started.get()
    behind = start(encoder, "b")
    await asyncio.sleep(0)
    release.set_exception(unavailable("down"))
    for waiter in (first, behind):
        with pytest.raises(RequestError, match="down"):
            await waiter
    later = start(encoder, "c")
    (await calls.started.get())[1].set_result(None)
    assert (await later).ids.tolist() == [99]


@pytest.mark.parametrize(("size", "smaller"), [(100_000, 1), (1_000_000, 100_000)])
async def test_a_huge_text_does_not_hold_up_a_prompt(size, smaller):
    encoder = BatchingEncoder(calls := HeldCalls())
    huge = start(encoder, "x" * size)
    _, release_huge = await calls.started.get()
    prompt = start(encoder, "a" * smaller)
    (await calls.started.get())[1].set_result(None)
    assert (await prompt).ids.tolist() == [97] * smaller
    release_huge.set_result(None)
    assert (await huge).full_length == size


async def test_a_caller_with_many_long_texts_neither_delays_nor_shuts_out_another():
    encoder, size = BatchingEncoder(calls := HeldCalls()), 2 << 20
    flood = [start(encoder, "a" * size) for _ in range(MAX_WAITING_BYTES // size)]
    _, release = await calls.started.get()
    with pytest.raises(RequestError, match="kept for other callers"):
        await flood[-1]
    other = start(encoder, "b" * size, caller="b")
    await asyncio.sleep(0)
    order = []
    for _ in range(2):
        release.set_result(None)
        texts, release = await calls.started.get()
        order += [text[0] for text in texts]
    assert "b" in order
    for task in (*flood, other):
        task.cancel()
    await asyncio.gather(*flood, other, return_exceptions=True)


async def test_a_chat_that_an_earlier_tokenizer_worker_would_misread_is_not_answered():
    async def earlier(items):
        return EncodeResponse(ids=pad_left([[1]]), full_lengths=[1])

    encoder, messages = BatchingEncoder(earlier), [{"role": "user", "content": "a"}]
    assert (await encoder.encode(EncodeItem(chat=Chat(messages=messages)), Caller("a"))).ids == [1]
    prefilled = EncodeItem(chat=Chat(messages=messages, continue_final_message=True))
    with pytest.raises(RequestError, match="earlier release"):
        await encoder.encode(prefilled, Caller("a"))
