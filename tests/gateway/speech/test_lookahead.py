import asyncio

from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.speech.recorded import Lookahead


async def test_windows_ahead_fill_what_a_key_and_the_gateway_leave_and_block_no_request():
    lookahead, key, other = Lookahead(3), Caller("key", limit=3), Caller("other")
    done = asyncio.get_running_loop().create_future()
    with key.holding(1):
        for _ in range(2):
            assert lookahead.has_room(key, 1)
            lookahead.lend(key, 1, done)
        assert not lookahead.has_room(key, 1)
        with key.holding(2):
            assert lookahead.has_room(other, 1)
        lookahead.lend(other, 1, done)
        assert not lookahead.has_room(other, 1)
        done.cancel()
        await asyncio.sleep(0)
        assert lookahead.has_room(key, 2)
