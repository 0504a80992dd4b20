"""A runner that adds draft tokens to a plan, and reports those that the model agrees with."""

from dataclasses import dataclass

from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool, blocks_for
from tokenloom_model.decoding.single import SingleRow
from tokenloom_model.scheduling.plan import Chunk, Plan, Runner
from tokenloom_model.scheduling.queries import Reading
from tokenloom_model.scheduling.sequence import Sequence
from tokenloom_model.speculation.advisor import Advisor
from tokenloom_model.speculation.drafters import Draft


@dataclass
class DraftCounts:
    drafts: int = 0
    tokens: int = 0
    accepted: int = 0


class Speculator:
    """Drafts borrow only blocks that the plan has left available, and publish none."""

    def __init__(self, runner: Runner, pool: BlockPool, advisor: Advisor):
        self.counts = DraftCounts()
        self._runner = runner
        self._pool = pool
        self._advisor = advisor

    def run(self, plan: Plan) -> list[Reading]:
        advice = self._advisor.advise(plan)
        drafts: dict[int, Draft] = {}
        for index, guesses in advice.looked_up.items():
            if draft := self._open(plan.chunks[index], len(guesses)):
                draft.sequence.tokens += guesses[: draft.length]
                drafts[index] = draft
        ordered = {
            index: draft
            for index, length in advice.ordered.items()
            if (draft := self._open(plan.chunks[index], length))
        }
        if ordered:
            assert self._advisor.drafter
            self._advisor.drafter.write(list(ordered.values()), advice.catch_up)
        drafts |= ordered
        if not drafts:
            return self._runner.run(plan)

        chunks = plan.chunks.copy()
        for index, draft in drafts.items():
            start, end = chunks[index].start, len(draft.sequence.tokens)
            chunks[index] = Chunk(
                draft.row, draft.sequence, start, end, draft.query, drafted=end - draft.known
            )
        readings = self._runner.run(Plan(plan.copies, chunks))
        for index, draft in drafts.items():
            self._close(draft, readings[index].accepted)
        for index, draft in ordered.items():
            self._advisor.judge(draft.row, chunks[index].drafted, readings[index].accepted)
        return readings

    def _open(self, chunk: Chunk, length: int) -> Draft | None:
        row, blocks = chunk.row, chunk.sequence.blocks.copy()
        assert isinstance(row, SingleRow)
        assert chunk.query
        length = min(length, (len(blocks) + self._pool.available) * BLOCK_SIZE - chunk.end)
        if not length:
            return None
        blocks += [self._pool.take() for _ in range(blocks_for(chunk.end + length) - len(blocks))]
        copy = Sequence(chunk.sequence.tokens.copy(), computed=chunk.start, blocks=blocks)
        return Draft(row, chunk.query, copy, chunk.end, length)

    def _close(self, draft: Draft, accepted: int) -> None:
        """The row keeps the blocks that hold accepted tokens."""
        kept = blocks_for(draft.known + accepted)
        draft.row.sequences[0].blocks = draft.sequence.blocks[:kept]
        self._pool.release(draft.sequence.blocks[kept:])
        drafted = len(draft.sequence.tokens) - draft.known
        self.counts.drafts += drafted > 0
        self.counts.tokens += drafted
        self.counts.accepted += accepted
