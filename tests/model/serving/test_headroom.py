import pytest

from tests.support.fake_runner import fake_engine
from tests.support.rows import greedy
from tokenloom_model.serving import headroom
from tokenloom_model.serving.loop import EngineLoop


@pytest.mark.parametrize(("left", "may_grow"), [(500, True), (200, False)])
def test_the_prefix_cache_stops_growing_when_others_have_taken_its_memory(
    monkeypatch, left, may_grow
):
    readings = iter([1000])
    monkeypatch.setattr(headroom, "available_memory", lambda: next(readings, left))
    loop = EngineLoop(engine := fake_engine(greedy([1], 1)))
    with pytest.raises(InterruptedError):
        loop.run(lambda events: loop.fail(InterruptedError()))
    assert engine.scheduler.blocks.may_grow == may_grow
    assert engine.scheduler.blocks.now > 0
