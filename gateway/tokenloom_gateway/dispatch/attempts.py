"""A row as the gateway tracks it, through every worker that has a try at it."""

import asyncio
import secrets
from collections import defaultdict
from dataclasses import dataclass, field

import grpc

from tokenloom.runtime import features
from tokenloom.runtime.errors import RequestError, failed_precondition
from tokenloom.v1 import generation_pb2, worker_pb2
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.telemetry import requests

# A strike is a worker that died while running the row. One may be chance, so it takes two to make
# the row a suspect. Suspects run one at a time.
SUSPECT_STRIKES = 2
FINAL_STRIKES = 3


def new_id() -> int:
    return secrets.randbits(64)


class StrandedError(Exception):
    """No worker of the job's fingerprint can run it, and no token has pinned it to that one.

    The request must be prepared anew, since the next worker may need another tokenizer.
    """


@dataclass(eq=False)
class Group:
    """Rows that take their turns as one request: a request's own, or those of a whole list."""

    rows: int = 0  # How many attempts it has made.
    id: int = field(default_factory=new_id)


@dataclass(eq=False)
class Job:
    """What the rows of one request share. It outlasts a StrandedError."""

    caller: Caller
    bulk: bool = False
    cache_salt: str = ""
    group: Group = field(default_factory=Group)
    id: int = field(default_factory=new_id)
    siblings: bool = False  # It has several rows, which may share a prompt.
    adapter: str = ""  # The fingerprint of the one that its rows run with.
    admitted: bool = False
    pinned: bool = False  # It has tokens, so only a worker with the same fingerprint can go on.
    needs: frozenset[str] = frozenset()  # Of a worker, besides what each row shows.
    strikes: int = 0  # Of its stranded attempts, for those that replace them.
    record: requests.Record = field(default_factory=requests.current)

    def attempt(
        self, row: worker_pb2.Row, prompt: list[int], fingerprint: str, wake: asyncio.Event
    ) -> "Attempt":
        self.group.rows += 1
        row.request, row.group, row.bulk = self.id, self.group.id, self.bulk
        row.caller, row.scope = self.caller.id, self.caller.scope(self.cache_salt)
        row.traceparent, row.adapter = self.record.span.traceparent, self.adapter
        needs = self.needs | features.needed_by(row)
        return Attempt(self, row, prompt, fingerprint, needs, wake, strikes=self.strikes)


@dataclass(eq=False)
class Attempt:
    job: Job
    row: worker_pb2.Row
    prompt: list[int]
    fingerprint: str
    needs: frozenset[str]  # The task and the features that its worker must have.
    wake: asyncio.Event  # Set soon after a field below changes. Attempts may share one.
    owner: Worker | None = None
    strikes: int = 0  # Workers that died with it since its last new token.
    home: Worker | None = None  # The worker in whose list it waits, or is to.
    stays_until: float = 0.0  # Before this time, it is not moved from its home for being slow.
    twin: "Attempt | None" = None  # Set: a second try is under way. See hedging.py.
    original: "Attempt | None" = None  # Set: it is that one's twin.
    wait: requests.Wait = field(init=False)
    report: worker_pb2.PromptReport | None = None
    # By output: every token so far, and what has not been taken yet.
    tokens: defaultdict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    outputs: dict[int, generation_pb2.Output] = field(default_factory=dict)
    token_ends: list[int] = field(default_factory=list)  # Of aligned speech, once it is complete.
    vector: bytes = b""  # Of a row that pools, likewise.
    complete: bool = False
    error: RequestError | StrandedError | None = None

    @property
    def id(self) -> int:
        return self.row.attempt

    def renew(self) -> None:
        """Readies it to be pushed, under an id that no worker has seen."""
        self.row.attempt, self.owner = new_id(), None
        self.wait = requests.Wait(self.job.record)
        self.row.suspect = self.strikes >= SUSPECT_STRIKES
        if not self.row.HasField("beams"):
            self.row.generated[:] = self.tokens.get(self.row.sampling.sequence_index, ())
        if self.report:
            self.row.score_from = 0

    def record(self, update: worker_pb2.RowUpdate) -> bool:
        """Returns whether the answer has got further.

        Raises RequestError if the tokens do not follow those before them.
        """
        if update.HasField("prompt"):
            self.report, self.complete = self.report or update.prompt, update.last
            return self.complete
        output = update.output
        known = self.tokens[index := output.index]
        if update.position != len(known):
            _drop_replayed(output, update.position, known)
        if new := output.token_ids[:]:
            known += new
            self.job.pinned, self.job.strikes, self.strikes = True, 0, 0
        elif not output.finish_reason:
            return False
        # Copied, since a part of a Step would keep all of it in memory.
        if index not in self.outputs:
            self.outputs[index] = generation_pb2.Output()
        self.outputs[index].MergeFrom(output)
        if output.finish_reason:
            self.token_ends += update.token_ends
            if update.vector:
                self.vector, self.job.pinned = update.vector, True
        self.complete = update.last
        return True

    def take_outputs(self) -> list[generation_pb2.Output]:
        """All that is new of each output, in one piece."""
        taken, self.outputs = self.outputs, {}
        return [taken[index] for index in sorted(taken)] if len(taken) > 1 else [*taken.values()]


def _drop_replayed(output: generation_pb2.Output, position: int, known: list[int]) -> None:
    if position > len(known):
        problem = f"the worker sent token {position} out of order"
        raise RequestError(grpc.StatusCode.INTERNAL, problem)
    replayed = len(known) - position
    expected = known[position : None if output.finish_reason else position + len(output.token_ids)]
    if output.token_ids[:replayed] != expected:
        problem = f"output {output.index} does not start with the tokens already received"
        raise failed_precondition(problem)
    del output.token_ids[:replayed], output.logprobs[:replayed], output.alternatives[:replayed]


async def next_change(*attempts: Attempt) -> None:
    """Waits for a change in any of the attempts that share a `wake`, or raises the error of one."""
    for attempt in attempts:
        if attempt.error:
            raise attempt.error
    attempts[0].wake.clear()
    await attempts[0].wake.wait()
