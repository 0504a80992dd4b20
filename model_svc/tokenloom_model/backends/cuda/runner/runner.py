"""Runs a step as two graphs, each after one transfer to the device, and then one transfer back.

The first graph is the forward pass, padded to a size of the ladder. The second is the head and the
readout, padded likewise to cover the rows that are read. Lengths are only ever data.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.backends.cuda.runner import graphs
from tokenloom_model.backends.cuda.runner.batches import Batches, Staged
from tokenloom_model.backends.cuda.runner.buffers import Inputs
from tokenloom_model.backends.cuda.runner.reads import SPARE_WORDS, Reader, Reads
from tokenloom_model.backends.ops import KvCache, StepLimits, TextModel
from tokenloom_model.cache.state import Segment
from tokenloom_model.runners.chunks import segment_table
from tokenloom_model.scheduling.plan import Chunk, DraftQuery, Runner, Step
from tokenloom_model.scheduling.queries import Choice, ChunkOutput, Query
from tokenloom_model.speculation.policy import MOST_DEVICE_ROWS


class StaticRunner(Runner):
    overlaps = True

    def __init__(
        self,
        model: TextModel,
        device: torch.device,
        blocks: int,
        limits: StepLimits,
        speculates: bool = True,
        spare_words: int = SPARE_WORDS,
        drafts_on: KvCache | None = None,
    ):
        """With `drafts_on`, it drafts on that cache by the model's predictor."""
        self.speculates = speculates
        self._model, self._cache = model, drafts_on or model.new_cache(blocks)
        self.stores = [self._cache.blocks]
        self._pass = (model.predictor if drafts_on else None) or model
        self._batches = Batches(model, device, limits)
        padding = self._batches.batch(1, torch.zeros(1, dtype=torch.int32, device=device))
        hidden = self._pass.forward(padding, self._cache)
        self._hidden = hidden.new_zeros((limits.tokens, hidden.shape[1]))
        vocab_size = self._pass.logits(hidden).shape[1]
        self._reader = Reader(self._logits_of, vocab_size, limits, device, model.hears, spare_words)
        self._staged = Staged(*np.zeros((2, 0), np.int32))
        self._chunks: Sequence[Chunk] = ()

        width = 2 + 3 * model.layout.state_blocks
        self._redone = Inputs({"segments": (MOST_DEVICE_ROWS, width)}, 0, device)
        self._send_segments([])
        redoes = speculates and model.layout.state_blocks and not drafts_on
        redo = partial(model.redo, self._redone.device["segments"], self._cache) if redoes else None

        self._sizes = graphs.ladder(limits.tokens)
        forwards = [partial(self._forward, size) for size in self._sizes]
        works: list[graphs.Work] = [*([redo] if redo else []), *self._reader.works, *forwards]
        replays = iter(graphs.capture(works[::-1], device)[::-1])
        self._redo = next(replays) if redo else None
        self._reader.works = list(islice(replays, len(self._reader.works)))
        self._forwards = list(replays)

        if speculates and model.predictor and not drafts_on:
            few = StepLimits(MOST_DEVICE_ROWS, MOST_DEVICE_ROWS, limits.context)
            self.draft_copy = StaticRunner(model, device, blocks, few, drafts_on=self._cache)

    def run(self, step: Step) -> list[ChunkOutput]:
        self.start(step)
        return self.read(step)()

    def start(self, step: Step) -> None:
        self._staged, self._chunks = self._batches.send(step), step.chunks
        self._forwards[bisect_left(self._sizes, self._staged.ends[-1])]()

    def read(self, step: Step) -> Callable[[], list[ChunkOutput]]:
        chunks, (ends, lengths) = step.chunks, self._staged
        queries = [c.query for c in chunks if c.query and not (c.scored or c.drafted)]
        if len(queries) == len(chunks):  # As in nearly every step.
            keeps = np.arange(1, len(chunks) + 1, dtype=np.int32)
            no_targets = np.full_like(keeps, -1)
            wait = self._reader.start(Reads(queries, ends - 1, lengths, no_targets, keeps))
            return lambda: list(map(ChunkOutput, wait()))
        reads = _list_reads(chunks, ends.tolist())
        return partial(_outputs, chunks, self._reader.start(reads) if reads.queries else list)

    def answer_drafts(self, queries: list[DraftQuery]) -> list[list[Choice]]:
        (ends, lengths), chunks = self._staged, [each.chunk for each in queries]
        back = np.array([self._chunks[n].drafted - guess for n, guess, _ in queries], np.int32)
        reads = Reads(
            [each.query for each in queries],
            *(ends[chunks] - back, lengths[chunks] - back + 1),
            *(np.full_like(back, -1), np.zeros_like(back)),
        )
        return self._reader.start(reads)()

    def redo(self, segments: list[Segment]) -> None:
        assert self._redo
        self._send_segments(segments)
        self._redo()

    def _send_segments(self, segments: list[Segment]) -> None:
        padded = segments + [Segment(0)] * (MOST_DEVICE_ROWS - len(segments))
        table = segment_table([(0, each) for each in padded], self._model.layout.state_blocks)
        self._redone.wait()
        self._redone.host["segments"][:] = table.numpy()
        self._redone.upload(table.numel())

    def _forward(self, size: int) -> None:
        self._batches.copy_blocks(self._cache)
        batch = self._batches.batch(size, self._reader.drawn)
        self._hidden[:size] = self._pass.forward(batch, self._cache)

    def _logits_of(self, rows: Tensor) -> Tensor:
        return self._pass.logits(self._hidden.index_select(0, rows))


def _list_reads(chunks: Sequence[Chunk], ends: list[int]) -> Reads:
    """Each chunk's scored tokens, and then its query."""
    queries, numbers = [], []
    for index, (chunk, end) in enumerate(zip(chunks, ends, strict=True)):
        before = end - chunk.end - 1  # From a token's position to the row of its logits.
        if chunk.scored:
            queries += [Query(0, alternatives=chunk.alternatives)] * len(chunk.scored)
            numbers += [(before + at, at, chunk.tokens[at], 0) for at in chunk.scored]
        if chunk.query:
            queries.append(chunk.query)
            position = chunk.end - chunk.drafted
            numbers.append((before + position, position, -1, index + 1))
    return Reads(queries, *np.array(numbers, np.int32).reshape(-1, 4).T)


def _outputs(chunks: Sequence[Chunk], wait: Callable[[], list[list[Choice]]]) -> list[ChunkOutput]:
    answers, outputs = iter(wait()), []
    for chunk in chunks:
        scores = islice(answers, len(chunk.scored))
        scored = [choice.logprob for (choice,) in scores if choice.logprob]
        outputs.append(ChunkOutput(next(answers) if chunk.query else [], scored))
    return outputs
