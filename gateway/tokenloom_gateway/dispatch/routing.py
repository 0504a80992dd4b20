"""Chooses a *home* for a row: the worker that has its prefix cached, unless that one is too busy.

A row with no home goes on the shared list. Prefixes that several rows start from, such as a system
prompt, gain further holders as their use grows.
"""

import logging
import random
import time
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from weakref import WeakKeyDictionary

from tokenloom.runtime.queue import Producer, QueueError
from tokenloom_gateway.dispatch import prefixes
from tokenloom_gateway.dispatch.attempts import Attempt, Job
from tokenloom_gateway.dispatch.prefixes import SOUGHT, WRITTEN, lengths_of, marks_of
from tokenloom_gateway.dispatch.registry import Worker

REMEMBERED_MARKS = 16_384
SIBLINGS_TOGETHER = 32
_LEAST_SHARE = 1 / 8  # Of a prompt, for a prefix to be worth going anywhere for.
_CANDIDATES = 8  # Gateways that all chose the least busy of many workers would swamp it.
_LEAST_PATIENCE, _TIMES_PREFILL = 0.5, 2
_SOUGHT_AT_ONCE = 64
# What a copy of a prefix is worth, as the tokens of it that buy its holder one more of each:
_TOKENS_A_ROW_OF_ONE = 256  # Rows above the mean, if it is one conversation's past.
_TOKENS_A_ROW_OF_MANY = 2048  # The same, if several rows start from it.
_TOKENS_A_USE = 512  # Rows that it is sent before another worker takes the prefix up.
_CHEAP_TOKENS = 1024  # A longer prefix stays with a holder that is idle.
_log = logging.getLogger(__name__)

# By the tag of each worker that has a prefix, how many rows have been sent there for its sake.
Holders = dict[int, int]


class Fleet:
    """The workers that can be a home now, and their rows, with those on the way to them."""

    def __init__(self, workers: Iterable[Worker], on_the_way: Mapping[Worker, int]):
        self.rows = {w: w.rows + on_the_way.get(w, 0) for w in workers if w.can_be_home}
        self.by_tag = {worker.tag: worker for worker in self.rows}
        self.mean = sum(self.rows.values()) / max(len(self.rows), 1)

    def add_row(self, worker: Worker) -> None:
        self.rows[worker] += 1
        self.mean += 1 / len(self.rows)

    def least_busy(self, tags: Iterable[int], uses: Holders) -> Worker | None:
        """Of some of those workers. Ties go to the one with the fewest `uses`."""
        live = list(self.by_tag.keys() & tags)
        some = [self.by_tag[tag] for tag in random.sample(live, min(len(live), _CANDIDATES))]
        return min(some, key=lambda w: (self.rows[w], uses.get(w.tag, 0)), default=None)


@dataclass(eq=False)
class _Prompt:
    """What of a waiting row's prompt can come from a cache. Samples share one."""

    tokens: int
    marks: "array[int]"  # At the lengths that are sought.

    def longest_first(self) -> Iterable[tuple[int, int]]:
        return zip(lengths_of(self.tokens, SOUGHT)[::-1], self.marks[::-1], strict=True)

    def written(self) -> list[int]:
        lengths = lengths_of(self.tokens, WRITTEN)
        return [mark for length, mark in self.longest_first() if length in lengths]


@dataclass
class _Siblings:
    """The latest rows of a request to have gone to one worker together."""

    mark: int
    home: Worker
    rows: int = 0


class Router:
    """For one fingerprint."""

    def __init__(self, fingerprint: str, queue: Producer):
        self._seed = fingerprint.encode()
        self._directory = prefixes.Directory(queue)
        self._prompts: dict[Attempt, _Prompt] = {}
        self._unsought: dict[_Prompt, None] = {}
        # What this gateway has seen itself or found in the directory, least recently used first.
        self._holders: OrderedDict[int, Holders] = OrderedDict()
        self._siblings: WeakKeyDictionary[Job, _Siblings] = WeakKeyDictionary()
        self._warned = False

    @property
    def behind(self) -> bool:
        """Whether `look_up` has work to do."""
        return bool(self._unsought or self._directory.unwritten)

    def add(self, attempts: Sequence[Attempt]) -> None:
        """Takes attempts that have one prompt."""
        first = attempts[0]
        tokens = (
            first.row.score_from
            if first.row.score_from and not first.row.max_new_tokens
            else len(first.prompt)
        )
        if (lengths := lengths_of(tokens, SOUGHT)) and not first.row.HasField("audio"):
            prompt = _Prompt(tokens, marks_of(self._seed_of(first), first.prompt, lengths))
            self._prompts |= dict.fromkeys(attempts, prompt)
            self._unsought[prompt] = None

    def forget(self, attempt: Attempt) -> None:
        """Any worker may have it from now on."""
        self._prompts.pop(attempt, None)
        attempt.home = None

    def claimed(self, attempt: Attempt, worker: Worker) -> None:
        if prompt := self._prompts.get(attempt):
            self._note(prompt.written(), worker)
        else:
            self._note_tokens(attempt, worker, after=0)

    def finished(self, attempt: Attempt, worker: Worker) -> None:
        """A conversation's next prompt has the answer in it too."""
        self._note_tokens(attempt, worker, after=len(attempt.prompt))

    async def look_up(self, workers: Sequence[Worker]) -> None:
        """One command to the queue, for however many rows."""
        prompts = list(islice(self._unsought, _SOUGHT_AT_ONCE if len(workers) > 1 else None))
        for prompt in prompts:
            del self._unsought[prompt]
        marks = list({mark for each in prompts for mark in each.marks}) if len(workers) > 1 else []
        if not (marks or self._directory.unwritten):
            return
        try:
            tags = await self._directory.exchange(marks)
        except QueueError as error:
            if not self._warned:
                _log.warning("Routing without other gateways' prefixes: %s", error)
            self._warned = True
            return
        live, self._warned = {worker.tag for worker in workers}, False
        for mark, tag in zip(marks, tags, strict=True):
            if tag in live:
                self._holders_of(mark).setdefault(tag, 0)

    def is_ready(self, attempt: Attempt) -> bool:
        return self._prompts.get(attempt) not in self._unsought

    def may_have_home(self, attempt: Attempt) -> bool:
        prompt = self._prompts.get(attempt)
        return bool(attempt.home or (prompt and (attempt.job.siblings or self._known(prompt))))

    def choose(self, attempt: Attempt, fleet: Fleet) -> Worker | None:
        """For an attempt that may have a home. It changes nothing until `send` is called."""
        if attempt.home:
            return attempt.home if attempt.home in fleet.rows else None
        prompt, siblings = self._prompts[attempt], self._siblings.get(attempt.job)
        if siblings and siblings.mark == prompt.marks[-1] and siblings.home in fleet.rows:
            return siblings.home
        length, holders = self._known(prompt) or (0, {})
        best = fleet.least_busy(holders, holders)
        if not best or _is_crowded(best, fleet, length, holders):
            other = fleet.least_busy(fleet.by_tag.keys() - holders, holders)
            if other and (not best or fleet.rows[other] <= fleet.rows[best]):
                return other
        return best

    def send(self, attempt: Attempt, home: Worker | None) -> None:
        """Counts the attempt as on its way to that worker, or to any."""
        prompt, saved = self._prompts.get(attempt), 0
        if prompt and home:
            saved, _ = self._known(prompt) or (0, {})
            for mark in self._holders.keys() & prompt.marks:
                self._holders[mark][home.tag] = self._holders[mark].get(home.tag, 0) + 1
            if attempt.job.siblings:
                saved = prompt.tokens
                self._count_sibling(attempt.job, prompt.marks[-1], home)
        for mark in prompt.written() if prompt else ():
            holders = self._holders_of(mark)  # Even with none, the next row knows of this one.
            if home:
                holders.setdefault(home.tag, 0)
        attempt.home = home
        attempt.stays_until = time.monotonic() + patience(home, saved) if home else 0.0

    def belongs_elsewhere(self, attempt: Attempt, worker: Worker) -> bool:
        """Whether it had better wait a little longer for another worker."""
        if attempt.home:
            return attempt.home is not worker and time.monotonic() < attempt.stays_until
        prompt = self._prompts.get(attempt)
        length, holders = (prompt and self._known(prompt)) or (0, {})
        recent = attempt.wait.seconds < patience(worker, length)
        return bool(holders) and worker.tag not in holders and recent

    def _known(self, prompt: _Prompt) -> tuple[int, Holders] | None:
        """The longest of its prefixes that has been seen, unless that is too short."""
        for length, mark in prompt.longest_first():
            if length < prompt.tokens * _LEAST_SHARE:
                break
            if mark in self._holders:
                return length, self._holders_of(mark)
        return None

    def _seed_of(self, attempt: Attempt) -> bytes:
        return (attempt.row.adapter.encode() or self._seed) + attempt.row.scope

    def _count_sibling(self, job: Job, mark: int, home: Worker) -> None:
        siblings = self._siblings.get(job)
        if not (siblings and (siblings.mark, siblings.home) == (mark, home)):
            siblings = self._siblings[job] = _Siblings(mark, home)
        siblings.rows += 1
        if siblings.rows == SIBLINGS_TOGETHER:
            del self._siblings[job]

    def _note_tokens(self, attempt: Attempt, worker: Worker, after: int) -> None:
        if attempt.row.HasField("audio") or not worker.hello.prefix_cache:
            return
        tokens = attempt.prompt + next(iter(attempt.tokens.values()), [])
        if lengths := [each for each in lengths_of(len(tokens), WRITTEN) if each > after]:
            self._note(marks_of(self._seed_of(attempt), tokens, lengths), worker)

    def _note(self, marks: Sequence[int], worker: Worker) -> None:
        if worker.hello.prefix_cache:
            self._directory.note(marks, worker.tag)
            for mark in marks:
                self._holders_of(mark).setdefault(worker.tag, 0)

    def _holders_of(self, mark: int) -> Holders:
        holders = self._holders.setdefault(mark, {})
        self._holders.move_to_end(mark)
        if len(self._holders) > REMEMBERED_MARKS:
            self._holders.popitem(last=False)
        return holders

    def drop_worker(self, worker: Worker) -> None:
        for holders in self._holders.values():
            holders.pop(worker.tag, None)


def _is_crowded(home: Worker, fleet: Fleet, length: int, holders: Holders) -> bool:
    """Whether it is better that another worker reads the prefix, which is so many tokens long."""
    above_mean = fleet.rows[home] - fleet.mean
    if not any(holders.values()):  # One conversation's past, which no other row will gain by.
        return above_mean > 2 + fleet.mean / 4 + length / _TOKENS_A_ROW_OF_ONE
    # Conversations come back to where they began, so one worker must not begin them all.
    had_its_share = holders[home.tag] >= 2 + length / _TOKENS_A_USE
    worth_a_copy = fleet.rows[home] > 0 or length < _CHEAP_TOKENS
    return above_mean > length / _TOKENS_A_ROW_OF_MANY or (had_its_share and worth_a_copy)


def patience(home: Worker, saved: int) -> float:
    """How long a row waits for the worker that saves it so many tokens."""
    return _LEAST_PATIENCE + _TIMES_PREFILL * saved * home.hello.prefill_token_seconds
