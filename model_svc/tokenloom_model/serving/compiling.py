"""Readies rows' formats on other threads, so that neither the engine nor the network waits."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

import grpc

from tokenloom.runtime.errors import FatalError, RequestError, invalid
from tokenloom.runtime.grammars import GrammarError
from tokenloom.runtime.guiding import Guide
from tokenloom.runtime.matching import Matcher
from tokenloom_model.scheduling.rows import Row


class Unready(NamedTuple):
    row: Row
    matcher: Matcher | Guide
    generated: list[int]


Outcomes = dict[Row, RequestError | None]


class Compiler:
    def __init__(self, settle: Callable[[Outcomes], None]):
        """`settle` is given each grammar's rows when they are ready, or known to be unfit."""
        self._settle = settle
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._running: set[asyncio.Future[list[None]]] = set()

    def start(self, rows: list[Unready], done: Callable[[], None]) -> None:
        by_grammar = defaultdict(list)
        for each in rows:
            by_grammar[each.matcher.grammar].append(each)
        work = asyncio.gather(*(self._run(*group) for group in by_grammar.items()))
        self._running.add(work)
        work.add_done_callback(self._running.remove)
        work.add_done_callback(lambda _: done())

    async def _run(self, grammar: str, rows: list[Unready]) -> None:
        # Later batches wait for the first one's compilation, without taking a thread each.
        async with self._turns.setdefault(grammar, asyncio.Lock()):
            self._settle(await asyncio.to_thread(_prepare, rows))


def _prepare(rows: list[Unready]) -> Outcomes:
    outcomes: Outcomes = dict.fromkeys(each.row for each in rows)
    try:
        for row, matcher, generated in rows:
            matcher.prepare()
            if matcher.accepted(generated) < len(generated):
                outcomes[row] = invalid("the tokens so far do not keep to the format")
    except GrammarError as error:
        return dict.fromkeys(outcomes, invalid(f"the format cannot be used: {error}"))
    except (FatalError, ImportError) as error:  # The tokenizer's files, or llguidance, are gone.
        problem = f"the worker cannot compile formats: {error}"
        return dict.fromkeys(outcomes, RequestError(grpc.StatusCode.INTERNAL, problem))
    return outcomes
