"""A scheduler and a runner, stepped together."""

from dataclasses import dataclass

from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.rows import Event
from tokenloom_model.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: Runner

    def step(self) -> list[Event]:
        plan = self.scheduler.plan()
        readings = self.runner.run(plan) if plan.chunks or plan.encodings else []
        return self.scheduler.commit(plan, readings)
