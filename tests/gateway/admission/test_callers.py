import contextlib
import sys

import pytest

from tokenloom.runtime.errors import FatalError, RequestError
from tokenloom_gateway.admission.callers import SPARE_CALLS, Caller, Callers, read_keys
from tokenloom_gateway.admission.gate import Gate

KEYS = "# the batch jobs\nfirst 8  # nightly\n\n  sec#ond\t\nthird\t2\t# ours"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_keys_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "keys").write_text(KEYS, encoding, newline=newline)
    assert read_keys(path, 5) == {"first": 8, "sec#ond": 5, "third": 2}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# none\n", "holds no key"),
        ("hush\nhush", "line 2: this key is listed twice"),
        ("hush 0", "line 1: .* 1 or more"),
        ("name hush", "line 1: write a key"),
        ("hush\xe9", "line 1: .*ASCII"),
    ],
)
def test_a_bad_keys_file_is_refused_without_repeating_a_key(tmp_path, text, words):
    (path := tmp_path / "keys").write_text(text)
    with pytest.raises(FatalError, match=words) as caught:
        read_keys(path, 5)
    assert "hush" not in str(caught.value).removeprefix(f"--api-keys {path}")


def test_a_key_is_one_caller_on_any_connection(tmp_path):
    (path := tmp_path / "keys").write_text(KEYS)
    callers = Callers(read_keys(path, sys.maxsize))
    assert callers.identify("Bearer first", "a") is callers.identify("bearer  first ", "b")


def test_without_keys_a_host_is_one_caller_on_any_port_and_in_either_family():
    def caller(peer):
        return Callers({}).identify("Bearer anything", peer)

    peers = "ipv4:10.0.0.1:1", "ipv6:%5B::ffff:10.0.0.1%5D:2", "http:10.0.0.1:3"
    assert len({caller(peer).scope("") for peer in peers}) == 1
    assert caller("ipv6:%5B::1%5D:1").id == caller("http:127.0.0.1:2").id
    assert caller("ipv4:10.0.0.1:1").scope("") != caller("ipv4:10.0.0.2:1").scope("")
    assert caller("ipv6:%5Bfd00::1%5D:1").scope("") != caller("ipv6:%5Bfd00::2%5D:1").scope("")


def test_a_salt_joins_hosts_and_splits_a_key_but_never_joins_keys(tmp_path):
    one, other = (Callers({}).identify("", f"ipv4:10.0.0.{n}:1") for n in (1, 2))
    assert one.scope("team") == other.scope("team") != other.scope("another")
    assert other.scope(one.name) != one.scope("")
    (path := tmp_path / "keys").write_text(KEYS)
    first, third = (
        Callers(read_keys(path, sys.maxsize)).identify(f"Bearer {key}", "a")
        for key in ("first", "third")
    )
    scopes = [first.scope(""), first.scope("a"), first.scope("b"), third.scope("a")]
    assert len(set(scopes)) == len(scopes)


def test_a_request_above_the_limit_runs_only_alone():
    caller = Caller("a", limit=2)
    with caller.holding(3), pytest.raises(RequestError, match="limit is 2"), caller.holding(1):
        pass
    with caller.holding(1), caller.holding(1):
        pass


async def test_one_key_cannot_take_all_the_open_calls(tmp_path):
    (path := tmp_path / "keys").write_text("leaky 2\nother 2")
    gate = Gate(Callers(read_keys(path, sys.maxsize)), write_timeout=1)
    async with contextlib.AsyncExitStack() as calls:
        for _ in range(2 + SPARE_CALLS):
            await calls.enter_async_context(gate.admitted("Bearer leaky", "peer"))
        with pytest.raises(RequestError, match="1026 open calls"):
            await calls.enter_async_context(gate.admitted("Bearer leaky", "peer"))
        await calls.enter_async_context(gate.admitted("Bearer other", "peer"))
    async with gate.admitted("Bearer leaky", "peer"):
        assert len(gate) == 1
