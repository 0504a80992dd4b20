"""Adds draft tokens to a plan, and reports those that the model agrees with."""

from dataclasses import dataclass

from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.scheduling.plan import DraftQuery, Plan, Runner, Step
from tokenloom_model.scheduling.queries import ChunkOutput
from tokenloom_model.speculation.advisor import Advisor
from tokenloom_model.speculation.drafters import Draft


@dataclass
class DraftCounts:
    drafts: int = 0
    tokens: int = 0
    accepted: int = 0


class Speculator:
    """Drafts borrow only blocks that the plan has left available, and publish none."""

    def __init__(self, pool: BlockPool, advisor: Advisor):
        self.counts = DraftCounts()
        self._pool = pool
        self._advisor = advisor

    def is_due(self, rows: int) -> bool:
        """Whether drafts for so many rows may gain more than overlapping the step would.

        Call it once a step, and `run` only if they may.
        """
        return self._advisor.is_due(rows)

    def run(self, plan: Plan, runner: Runner) -> list[ChunkOutput]:
        advice = self._advisor.advise(plan)
        drafts: dict[int, Draft] = {}
        for index, guesses in advice.looked_up.items():
            if draft := self._open(plan, index, len(guesses)):
                draft.sequence.tokens += guesses[: draft.length]
                drafts[index] = draft
        ordered = {
            index: draft
            for index, length in advice.ordered.items()
            if (draft := self._open(plan, index, length))
        }
        if ordered:
            assert self._advisor.drafter
            self._advisor.drafter.write(list(ordered.values()), advice.catch_up)
        drafts |= ordered

        chunks = plan.step.chunks.copy()
        for index, draft in drafts.items():
            tokens, blocks = draft.sequence.tokens, draft.sequence.blocks[:]
            chunks[index] = chunks[index]._replace(
                tokens=tokens, end=len(tokens), blocks=blocks, drafted=draft.guesses, decoding=False
            )
            # A state cannot be taken back, so it waits until the guesses are judged.
            if draft.state:
                logged = draft.state._replace(end=len(tokens), target=())
                chunks[index] = chunks[index]._replace(states=(logged,))
        outputs = runner.run(Step(chunks, plan.step.copies))
        _verify(drafts, outputs, runner)
        if kept := [
            d.state._replace(end=1 + outputs[n].accepted) for n, d in drafts.items() if d.state
        ]:
            runner.redo(kept)
        for index, draft in drafts.items():
            self._close(draft, outputs[index].accepted)
        for index, draft in ordered.items():
            self._advisor.judge(draft.row, draft.guesses, outputs[index].accepted)
        return outputs

    def _open(self, plan: Plan, index: int, length: int) -> Draft | None:
        (row, sequence), chunk = plan.owners[index], plan.step.chunks[index]
        assert isinstance(row, SingleRow)
        assert chunk.query
        log_blocks = sequence.layout.state_blocks
        length = min(length, sequence.room(self._pool, log_blocks) - chunk.end)
        if length <= 0 or self._pool.available < log_blocks:
            return None
        copy = sequence.for_guesses()
        copy.grow(self._pool, chunk.end + length)
        state = None
        if log_blocks:
            (segment,) = chunk.states
            state = segment._replace(log=self._pool.take_many(log_blocks))
        return Draft(row, chunk.query, copy, chunk.end, length, state)

    def _close(self, draft: Draft, accepted: int) -> None:
        """The row keeps the blocks that hold accepted tokens."""
        draft.sequence.shrink(self._pool, draft.known + accepted)
        if draft.state:
            self._pool.release(list(draft.state.log))
        draft.row.sequences[0].blocks = draft.sequence.blocks
        self.counts.drafts += draft.guesses > 0
        self.counts.tokens += draft.guesses
        self.counts.accepted += accepted


def _verify(drafts: dict[int, Draft], outputs: list[ChunkOutput], runner: Runner) -> None:
    """A position is sampled only once the guess before it has held. So a row is asked just what
    it would be asked with no draft, and nothing is spent on sampling after a wrong guess.

    On a device the round trips cost more than the sampling, so all the remaining positions are
    asked at once, unless that would show guesses to a format.
    """
    while drafts := {n: draft for n, draft in drafts.items() if draft.holds(outputs[n].choices)}:
        queries = []
        for index, draft in drafts.items():
            first = outputs[index].accepted
            end = draft.guesses if runner.overlaps and not draft.row.has_format else first + 1
            queries += [DraftQuery(index, n, draft.query_after(n)) for n in range(first, end)]
        for (index, _, _), choices in zip(queries, runner.answer_drafts(queries), strict=True):
            output = outputs[index]
            if not choices:  # The next step meets the same failure and reports it.
                drafts.pop(index, None)
            elif index in drafts and drafts[index].holds(output.choices):
                output.choices += choices
                output.accepted += 1
