import pytest

from tokenloom_model.chores import Chores


class Work:
    """Turns of a quarter of a second, on a clock of its own."""

    def __init__(self, turns):
        self.now = self.spent = 0.0
        self.chores = Chores(self._turns(turns), lambda: self.now)

    def _turns(self, count):
        for _ in range(count):
            self.now += 0.25
            self.spent += 0.25
            yield


def test_an_idle_worker_takes_a_turn_at_every_step():
    work = Work(turns=3)
    for _ in range(4):
        assert not work.chores.done
        work.chores.take_turn(busy=False)
    assert work.chores.done


def test_a_worker_that_is_never_idle_gives_them_a_fiftieth_of_its_time():
    work = Work(turns=40)
    while not work.chores.done:
        work.chores.take_turn(busy=True)
        work.now += 0.05
        assert work.now > 5 or not work.spent  # A short first request pays nothing.
    assert work.spent / work.now == pytest.approx(0.02, rel=0.05)
