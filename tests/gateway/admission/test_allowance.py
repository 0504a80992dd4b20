import contextlib

import pytest

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.admission.limits import Allowance


def fill(claims, allowance, caller):
    before = allowance.used
    with contextlib.suppress(RequestError):
        while True:
            claims.enter_context(allowance.claim(caller, 1))
    return allowance.used - before


def test_each_caller_leaves_room_for_the_next():
    allowance = Allowance(512, "things")
    with contextlib.ExitStack() as claims:
        assert [fill(claims, allowance, caller) for caller in "abc"] == [448, 56, 7]
    assert allowance.used == 0


def test_a_callers_only_claim_may_take_all_that_is_free_and_no_more():
    allowance = Allowance(100, "things")
    with allowance.claim("a", 10), allowance.claim("b") as take:
        take(90)
        with pytest.raises(RequestError, match="100 things, 90 of them this caller's") as caught:
            take(1)
    assert (allowance.used, caught.value.retry_after) == (0, 1)
