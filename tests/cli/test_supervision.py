"""When a supervisor gives a child up, with stand-ins for the processes and short times."""

import asyncio
from concurrent.futures import Future

import pytest

from tokenloom.cli import children as supervision
from tokenloom.runtime.errors import FatalError


class Child:
    """Sends that many heartbeats and dies. With none, it never becomes ready."""

    title, identity, failure = "the child", "same", ""

    def __init__(self, lifetime):
        self.ready, self.ended, self._sent, self._lifetime = Future(), Future(), 0, lifetime
        for future in (self.ready, self.ended):
            future.set_running_or_notify_cancel()
        if lifetime:
            self.ready.set_result("")

    @property
    def heartbeats(self):
        self._sent += 1
        if self._sent >= self._lifetime:
            self.kill()
        return self._sent

    def kill(self):
        if not self.ended.done():
            self.ended.set_result("it died")


@pytest.fixture(autouse=True)
def short_times(monkeypatch):
    times = {"_PAUSES": (0, 0), "_TICK_SECONDS": 0.001, "_STEADY_SECONDS": 0.01}
    for name, value in (times | {"_LEAST_START_SECONDS": 0.01}).items():
        monkeypatch.setattr(supervision, name, value)


async def last_words(*lifetimes, **options):
    left = [Child(lifetime) for lifetime in lifetimes]
    supervisor = supervision.Supervisor(lambda: left.pop(0), children := [])
    with pytest.raises(FatalError, match="the child keeps dying") as caught:
        await supervisor.keep_running(0.005, lambda child: asyncio.sleep(0), **options)
    assert not left
    assert [child.ended.done() for child in children] == [True]
    return str(caught.value).partition(": ")[2]


async def test_a_child_that_has_worked_steadily_has_all_its_restarts_again():
    assert await last_words(1, 1, 100, 1, 100, 1, 1) == "it died"


async def test_a_restart_that_never_becomes_ready_is_killed():
    assert (await last_words(1, 0, 0)).startswith("it was not ready after")


async def test_heartbeats_do_not_save_a_child_that_does_no_work():
    assert await last_words(99, 99, 99, at_work=lambda: False) == "it hung for 0.005 s"
