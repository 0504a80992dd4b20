"""A format that crashes or stalls llguidance costs only a process."""

import asyncio
import json
import threading

import pytest

from tests.support import tiny
from tests.support.formats import END
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.structured import checkers as module
from tokenloom_gateway.structured.checkers import Checkers, CheckRequest, CheckResult

DEFINITION = tiny.byte_level_tokenizer().to_str()


def question(schema, cpu_seconds=5.0):
    model = "hash", tiny.VOCAB_SIZE, (END,), DEFINITION
    return CheckRequest("json_schema", json.dumps(schema), {}, *model, cpu_seconds)


@pytest.mark.integration
async def test_a_crash_and_a_timeout_are_refusals_and_later_checks_work():
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2500)}
    deep = question({"$ref": "#/$defs/0", "$defs": links | {"2500": {}}})
    fields = {f"p{n}": {"pattern": f"^[a-z]{{1,{n}}}x{n}$"} for n in range(1, 2000)}
    slow = question({"properties": fields}, cpu_seconds=0.01)
    checkers = Checkers()
    asked = (checkers.run(each, Caller("a")) for each in (deep, slow, question({})))
    crashed, stalled, fine = await asyncio.gather(*asked)
    assert "nested too deeply" in crashed.problem
    assert "takes over 0.01 s to compile" in stalled.problem
    assert fine.grammar
    assert not fine.problem


class Stalled:
    """Stands for a process that compiles any format but "{}" until it is killed."""

    def __init__(self):
        self.killed = threading.Event()

    @property
    def alive(self):
        return not self.killed.is_set()

    def kill(self):
        self.killed.set()

    def run(self, question):
        if question.source != "{}":
            self.killed.wait(60)
        return CheckResult("grammar")


@pytest.fixture
def processes(monkeypatch):
    started = []
    monkeypatch.setattr(module, "_Checker", lambda: started.append(Stalled()) or started[-1])
    yield started
    for process in started:
        process.kill()


@pytest.mark.parametrize(
    ("size", "hog"),
    [(1, lambda n: Caller("a")), (100_000, lambda n: Caller("b", f"connection {n}"))],
    ids=["another caller's", "the same host's large ones"],
)
async def test_slow_formats_leave_a_process_for_a_small_one(processes, size, hog):
    checkers = Checkers()
    slow = [asyncio.create_task(checkers.run(question("x" * size), hog(n))) for n in range(8)]
    await asyncio.sleep(0)
    assert (await checkers.run(question({}), Caller("b"))).grammar
    assert not any(task.done() for task in slow)
    for task in slow:
        task.cancel()


async def test_checks_that_nobody_awaits_are_ended_or_never_begun(processes):
    checkers, caller = Checkers(), Caller("a")
    slow = [asyncio.create_task(checkers.run(question("x"), caller)) for _ in range(8)]
    await asyncio.sleep(0)
    for task in slow:
        task.cancel()
    assert (await checkers.run(question({}), caller)).grammar
    assert [process.alive for process in processes] == [False, False, True]


async def test_a_process_that_hangs_is_ended(processes, monkeypatch):
    monkeypatch.setattr(module, "_HUNG_SECONDS", 0.01)
    await Checkers().run(question("x"), Caller("a"))
    assert not processes[0].alive
