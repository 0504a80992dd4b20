"""A scheduler and a runner, stepped together."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenloom_model.device_errors import fatal_if_the_gpu_fails
from tokenloom_model.scheduling.plan import DeviceRunner, Runner
from tokenloom_model.scheduling.rows import Event
from tokenloom_model.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Engine:
    scheduler: Scheduler
    runner: Runner

    def step(self, meanwhile: Callable[[], None] = lambda: None) -> list[Event]:
        """If a device does the step's work, `meanwhile` is called while it is at it."""
        plan = self.scheduler.plan()
        with fatal_if_the_gpu_fails():
            if not (plan.chunks or plan.encodings):
                readings = []
            elif isinstance(self.runner, DeviceRunner):
                finish = self.runner.start(plan)
                meanwhile()
                readings = finish()
            else:
                readings = self.runner.run(plan)
        return self.scheduler.commit(plan, readings)
