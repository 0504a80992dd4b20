from types import SimpleNamespace

import grpc
import pytest

from tokenloom import TokenloomError
from tokenloom.client import retries
from tokenloom.client.gateways import Gateways


@pytest.mark.parametrize(("seconds_each", "tries"), [(5, 4), (16, 10)])
def test_only_calls_that_fail_soon_use_up_the_retry_timeout(monkeypatch, seconds_each, tries):
    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: now))
    now, library = 1, SimpleNamespace(insecure_channel=lambda *_: None)
    gateways = Gateways(library, "a:1", None, False, retry_timeout=15)
    policy = retries.Retries(gateways, None)
    policy.progressed()
    for made in range(1, 11):  # noqa: B007
        policy.call("Generate", None, lambda _: SimpleNamespace(Generate=lambda *a, **k: None))
        now += seconds_each
        try:
            policy.pause_after(TokenloomError(grpc.StatusCode.UNAVAILABLE, "", retry_after=0))
        except TokenloomError:
            break
    assert made == tries
