"""A scheduler and a runner, stepped together."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenloom_model.backends.errors import fatal_if_the_gpu_fails
from tokenloom_model.chores import Chores
from tokenloom_model.offload.offloader import Offloader
from tokenloom_model.scheduling.plan import Plan, Runner
from tokenloom_model.scheduling.queries import ChunkOutput
from tokenloom_model.scheduling.rows import Event, Row
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.speculation.speculator import Speculator


@dataclass
class Engine:
    scheduler: Scheduler
    runner: Runner
    speculator: Speculator | None = None
    chores: Chores = field(default_factory=Chores)
    offloader: Offloader | None = None
    # The step that a device is running, and what waits for its outputs.
    _under_way: tuple[Plan, Callable[[], list[ChunkOutput]]] | None = None

    @property
    def idle(self) -> bool:
        offloading = self.offloader and not self.offloader.idle
        return self.scheduler.idle and self.chores.done and not (self._under_way or offloading)

    @property
    def restoring(self) -> int:
        """The tokens of rows that wait for their prefixes to be read, and so are not scheduled."""
        return self.offloader.restorer.pending if self.offloader else 0

    def add(self, row: Row) -> None:
        (self.offloader or self.scheduler).add(row)

    def remove(self, row: Row) -> None:
        self.scheduler.remove(row)
        if self.offloader:
            self.offloader.restorer.remove(row)

    def step(self) -> list[Event]:
        """If the runner overlaps, this may leave a step under way, and give the last one's events.

        Only the choice of tokens needs the host to know the tokens before. So the host plans,
        commits and sends while the device is in a forward pass.
        """
        self.chores.take_turn(busy=not self.scheduler.idle or self.restoring > 0)
        scheduler, runner, speculator = self.scheduler, self.runner, self.speculator
        overlaps = runner.overlaps and not (speculator and speculator.is_due(scheduler.counts[0]))
        with fatal_if_the_gpu_fails():
            if self.offloader:
                self.offloader.take_turn()
            ahead = overlaps and self._under_way and scheduler.look_ahead(self._under_way[0])
            events = [] if ahead else self._collect()
            plan = scheduler.plan()
            if not (plan.step.chunks or plan.step.encodings):
                return events + self._collect()
            if not overlaps:
                outputs = speculator.run(plan, runner) if speculator else runner.run(plan.step)
                return events + scheduler.commit(plan, outputs)
            runner.start(plan.step)
            events += self._collect()
            scheduler.ask(plan)
            self._under_way = plan, runner.read(plan.step)
            return events

    def _collect(self) -> list[Event]:
        if not self._under_way:
            return []
        (plan, wait), self._under_way = self._under_way, None
        return self.scheduler.commit(plan, wait())
