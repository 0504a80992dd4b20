"""Engines that speculate and pace their prompts on a machine whose time is made up."""

from tests.support.fake_runner import FakeRunner, next_token, pick_after_guesses
from tokenloom_model.cache.layout import ONE_GROUP
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.engine import Engine
from tokenloom_model.runners.metered import Clock, MeteredRunner, measure
from tokenloom_model.scheduling.plan import Runner
from tokenloom_model.scheduling.queries import Choice, ChunkOutput
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.speculation.advisor import Advisor
from tokenloom_model.speculation.drafters import CopyDrafter, DraftModel
from tokenloom_model.speculation.speculator import Speculator


def exact_seconds(tokens):
    """Flat and then straight, which is not the shape that the cost model assumes."""
    return 0.017 + 0.0015 * max(0, tokens - 6)


def draft_seconds(tokens):
    return max(0.005, 0.0008 * tokens)


def novel(tokens):
    """A text that never repeats itself."""
    return hash((len(tokens), tokens[0], tokens[-1])) % 2**30


def looping(tokens):
    return 1000 + (len(tokens) + tokens[0]) % 7


def mistaken(pick, share):
    """Agrees with `pick` on all but this share of tokens."""
    return lambda tokens: pick(tokens) + (hash((tokens[-1], len(tokens), 5)) % 100 < 100 * share)


class Cacheless(Runner):
    """Picks as the fake runner does, but is quick, since it stores and checks nothing."""

    def __init__(self, pick):
        self.pick = pick

    def run(self, step):
        self._step = step
        known = [c.tokens[: c.end - c.drafted] if c.query else None for c in step.chunks]
        return [ChunkOutput([Choice(self.pick(tokens))] if tokens else []) for tokens in known]

    def answer_drafts(self, queries):
        return pick_after_guesses(self.pick, self._step, queries)


class Int8Copy(FakeRunner):
    """Needs the exact keys of a row's prefix, and leaves wrong ones where it computes."""

    def __init__(self, exact, pick):
        super().__init__(0, pick, exact.layout)
        self.cache = exact.cache

    def run(self, step):
        for chunk in step.chunks:
            for block, slot, position, key in self.places(chunk):
                if position >= chunk.start:
                    block[slot] = ("int8", key)
                assert block[slot] in (key, ("int8", key))
            self.advance_state(chunk)
        return [ChunkOutput([Choice(self.pick(chunk.tokens))]) for chunk in step.chunks]


class Timed(Runner):
    def __init__(self, machine, runner, seconds):
        self.machine, self.runner, self.seconds = machine, runner, seconds
        self.sizes = []

    def run(self, step):
        self.sizes.append(sum(chunk.end - chunk.start for chunk in step.chunks))
        self.machine.time += self.seconds(self.sizes[-1])
        return self.runner.run(step)

    def start(self, step):
        self.runner.start(step)

    def read(self, step):
        return self.runner.read(step)

    def answer_drafts(self, queries):
        return self.runner.answer_drafts(queries)

    def redo(self, segments):
        self.runner.redo(segments)


class Machine:
    def __init__(self):
        self.time = 0.0
        self.clock = Clock(lambda: self.time)

    def metered(self, runner, seconds, sets_pace=False):
        """Returns the timed runner too, so that a test can read its steps and change its speed."""
        timed = Timed(self, Cacheless(next_token), seconds)
        cost = measure(timed, self.clock, 1024, 0.0)
        timed.runner, timed.sizes, timed.overlaps = runner, [], runner.overlaps
        return timed, MeteredRunner(timed, cost, self.clock, sets_pace)

    def engine(
        self,
        runner,
        drafter=None,
        draft_cache=None,
        *,
        speculate=True,
        paced=True,
        pool=None,
        step_tokens=256,
        layout=ONE_GROUP,
        max_sequences=128,
        seconds=(exact_seconds, draft_seconds),
    ):
        """With a `draft_cache` of (blocks, context), the drafter is a model of its own."""
        pool = pool or BlockPool(4096)
        self.exact, exact = self.metered(runner, seconds[0], sets_pace=True)
        scheduler = Scheduler(
            pool, step_tokens, max_sequences, exact.cost if paced else None, layout
        )
        if drafter:
            self.drafter, metered = self.metered(drafter, seconds[1])
            drafter = (
                DraftModel(metered, *draft_cache, layout) if draft_cache else CopyDrafter(metered)
            )
        if not speculate:
            return Engine(scheduler, exact)
        advisor = Advisor(exact.cost, step_tokens, drafter, runner.overlaps)
        return Engine(scheduler, exact, Speculator(pool, advisor))

    def seconds_for(self, engine, *rows):
        start = self.time
        for row in rows:
            engine.scheduler.add(row)
        while not engine.idle:
            engine.step()
        return self.time - start
