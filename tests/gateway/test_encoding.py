import asyncio

import pytest

from tokenloom.runtime.errors import RequestError, unavailable
from tokenloom.runtime.padding import pad_left
from tokenloom.v1.tokenizer_pb2 import EncodeItem, EncodeResponse
from tokenloom_gateway.text.encoding import BatchingEncoder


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


async def test_what_arrives_during_a_call_forms_the_next_batch():
    encoder = BatchingEncoder(calls := HeldCalls())
    first = encoder.encode(EncodeItem(text="a"))
    texts, release = await calls.started.get()
    assert texts == ["a"]
    later = [encoder.encode(EncodeItem(text=text)) for text in ("bc", "gone", "d")]
    later[1].cancel()
    release.set_result(None)
    assert (await first).ids == [97]
    texts, release = await calls.started.get()
    assert texts == ["bc", "d"]
    release.set_result(None)
    assert [(await later[0]).ids, (await later[2]).ids] == [[98, 99], [100]]


async def test_a_failed_call_fails_those_behind_it_and_the_line_recovers():
    encoder = BatchingEncoder(calls := HeldCalls())
    first = encoder.encode(EncodeItem(text="a"))
    _, release = await calls.started.get()
    behind = encoder.encode(EncodeItem(text="b"))
    release.set_exception(unavailable("down"))
    for waiter in (first, behind):
        with pytest.raises(RequestError, match="down"):
            await waiter
    later = encoder.encode(EncodeItem(text="c"))
    (await calls.started.get())[1].set_result(None)
    assert (await later).ids == [99]


async def test_a_huge_text_does_not_hold_up_a_prompt():
    encoder = BatchingEncoder(calls := HeldCalls())
    huge = encoder.encode(EncodeItem(text="x" * 100_000))
    _, release_huge = await calls.started.get()
    prompt = encoder.encode(EncodeItem(text="a"))
    (await calls.started.get())[1].set_result(None)
    assert (await prompt).ids == [97]
    release_huge.set_result(None)
    assert (await huge).full_length == 100_000
