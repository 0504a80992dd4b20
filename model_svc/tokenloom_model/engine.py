"""A scheduler and a runner, stepped together."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom_model.backends.errors import fatal_if_the_gpu_fails
from tokenloom_model.chores import Chores
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.rows import Event
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.speculation.speculator import Speculator


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: Runner
    speculator: Speculator | None = None
    chores: Chores = field(default_factory=Chores)

    @property
    def idle(self) -> bool:
        return self.scheduler.idle and self.chores.done

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> list[Event]:
        """`meanwhile` is called once the runner has been started."""
        self.chores.take_turn(busy=not self.scheduler.idle)
        plan = self.scheduler.plan()
        if not (plan.step.chunks or plan.step.encodings):
            return []
        with fatal_if_the_gpu_fails():
            if self.speculator:
                outputs = self.speculator.run(plan, self.runner)
            else:
                finish = self.runner.start(plan.step)
                meanwhile()
                outputs = finish()
        return self.scheduler.commit(plan, outputs)
