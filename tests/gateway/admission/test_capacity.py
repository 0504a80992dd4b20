import contextlib
import contextvars
from types import SimpleNamespace

import pytest

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.admission import capacity
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.turns import FairQueue


@pytest.mark.parametrize(
    ("ahead", "seconds", "emptied", "refused"),
    [
        (80, 12, False, True),
        (80, 13, False, False),
        (80, None, False, False),
        (31, 1, False, False),
        (80, 1, True, False),
    ],
)
def test_a_row_is_refused_only_if_a_long_backlog_says_that_it_would_be_late(
    monkeypatch, ahead, seconds, emptied, refused
):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(capacity, "time", clock)
    pace = capacity.Throughput()
    for tick in range(50):  # Ten rows a second.
        now = tick / 10
        pace.filled()
        pace.finished()
        if emptied and tick == 30:
            pace.emptied()
    now, call = 5, contextvars.Context()
    call.run(capacity.set_deadline, seconds)
    with pytest.raises(RequestError, match="about 10") if refused else contextlib.nullcontext():
        call.run(pace.check, ahead, running=20)


def test_a_light_caller_is_not_behind_all_of_a_heavy_ones_rows():
    backlog = FairQueue()
    for item in range(100):
        backlog.add(item, Caller("heavy"))
    assert (backlog.ahead_of(Caller("heavy")), backlog.ahead_of(Caller("light"))) == (100, 1)
