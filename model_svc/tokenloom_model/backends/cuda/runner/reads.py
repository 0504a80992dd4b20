"""What is read from a step's logits: packed for the device, found there, and unpacked.

It gives the same outputs as `Readout`, with a fixed set of launches and no trip to the host.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from tokenloom_model.backends.cuda import edits, penalties, sampling
from tokenloom_model.backends.cuda import logits as rowwise
from tokenloom_model.backends.cuda.runner import graphs
from tokenloom_model.backends.cuda.runner.buffers import Inputs, Mirror, Words
from tokenloom_model.backends.cuda.runner.histories import Histories
from tokenloom_model.backends.ops import StepLimits
from tokenloom_model.backends.penalties import pack_penalties
from tokenloom_model.cache.table import Ints, ints
from tokenloom_model.scheduling.queries import Choice, Edits, Logprob, Query, SamplingParams

# Room for edits, and for results, beyond the most that one read can take.
SPARE_WORDS = 1 << 21
_LEAST_READS = 256  # In a round. The logits of a whole step of scored tokens would take gigabytes.
_ENTRY_WORDS: int = rowwise.ENTRY.value
T = TypeVar("T")


class Reads(NamedTuple):
    """Rows of the flat batch, whose logits answer a query or score a token."""

    queries: Sequence[Query]
    rows: Words
    positions: Words  # Of the tokens that the logits are for.
    targets: Words  # The token to score, or -1.
    keeps: Words  # The place in `Reader.drawn` for the token.

    def after(self, count: int) -> "Reads":
        return Reads._make(each[count:] for each in self)


class _Work(NamedTuple, Generic[T]):
    """A query as the kernels take it: numbers, or an array of each. 0 is no work."""

    drawn: T
    candidates: T
    reported: T  # How many of its picks get a log-probability.
    renormalised: T
    alternatives: T
    pooled_from: T
    penalty_words: T
    edit_words: T


class _Places(NamedTuple, Generic[T]):
    """Where a read's inputs lie and its results go."""

    row: T
    target: T
    keep: T
    picks: T  # Among the entries.
    alternatives: T
    penalties: T  # Among the inputs, or 0.
    edits: T
    unsent: T  # Its history's tokens from `sent` to `length`.
    history: T  # Among the histories.
    sent: T
    length: T


class _Packed(NamedTuple):
    header: bytes  # Its `_Work`, and then its draw.
    edits: bytes  # Its penalties first.
    history: "Ints | None"


class _Kept(NamedTuple):
    """The histories of the reads that have one."""

    histories: list[Ints]
    reads: Any  # Their indices, ascending.
    regions: Words


_WORK, _PLACES = len(_Work._fields), len(_Places._fields)


def _pack_query(vocab_size: int, query: Query) -> _Packed:
    pick, own = query.pick, query.edits or Edits()
    draw = pick if isinstance(pick, SamplingParams) else None
    candidates = min(pick, vocab_size) if isinstance(pick, int) else 0
    reported = 0 if query.alternatives is None else max(candidates, 1)
    lowering = pack_penalties(own.penalties) if own.penalties else b""
    banning = edits.pack(own, vocab_size)
    work = _Work(
        *(int(draw is not None), candidates, reported, int(reported and own.renormalised)),
        *(min(query.alternatives or 0, vocab_size), own.pooled_from or 0),
        *(len(lowering) // 4, len(banning) // 4),
    )
    header = ints(work).tobytes() + sampling.pack_draws([draw or SamplingParams()]).tobytes()
    return _Packed(header, lowering + banning, own.penalties.history if own.penalties else None)


class Reader:
    """Reads that do not fit its buffers take several rounds."""

    def __init__(
        self,
        logits_of: Callable[[Tensor], Tensor],
        vocab_size: int,
        limits: StepLimits,
        device: torch.device,
        hears: bool,
        spare_words: int,
    ):
        """`logits_of` takes rows of the flat batch. Only a model that `hears` pools tokens."""
        self._logits_of, self._hears = logits_of, hears
        self._most = most = min(limits.tokens, max(limits.sequences, _LEAST_READS))
        self.drawn = torch.zeros(1 + limits.sequences, dtype=torch.int32, device=device)
        self._packed = lru_cache(4 * most)(partial(_pack_query, vocab_size))
        tail = edits.most_words(vocab_size) + penalties.most_words(vocab_size)
        tail += limits.context + spare_words
        shapes = {"orders": (_WORK + _PLACES, most), "draws": (most, sampling.DRAW_WORDS.value)}
        self._inputs = Inputs(shapes, tail, device)
        self._histories = Histories(tail, most, device)
        self._counts = torch.zeros(most, vocab_size, dtype=torch.int32, device=device)
        self._room = 2 * vocab_size + spare_words // _ENTRY_WORDS
        self._results = Mirror(self._room * _ENTRY_WORDS, device)
        self._sizes = graphs.ladder(most)
        # The inputs are all zeros, which is nothing but padding. The owner may capture these.
        self.works: list[graphs.Work] = [partial(self._find, size) for size in self._sizes]

    def start(self, reads: Reads) -> Callable[[], list[list[Choice]]]:
        """Returns what waits for each read's choices. A score is the log-probability of one."""
        answers: list[list[Choice]] = []
        while True:
            count, wait = self._round(reads)
            if count == len(reads.queries):
                return lambda: answers + wait()
            answers += wait()
            reads = reads.after(count)

    def _round(self, reads: Reads) -> tuple[int, Callable[[], list[list[Choice]]]]:
        """Sends the leading reads that fit, and returns how many those are."""
        inputs = self._inputs
        headers, blobs, histories = zip(
            *map(self._packed, reads.queries[: self._most]), strict=True
        )
        table = np.frombuffer(b"".join(headers), np.int32).reshape(len(headers), -1)
        orders = np.zeros((_WORK + _PLACES, len(table)), np.int32)
        orders[:_WORK] = table[:, :_WORK].T
        work, at = _Work(*orders[:_WORK]), _Places(*orders[_WORK:])

        kept = self._find_histories(histories, reads.positions, at)
        picks, unsent = np.maximum(work.candidates, 1), at.length - at.sent
        entries = (picks + work.alternatives).cumsum()
        words, tokens = (work.penalty_words + work.edit_words).cumsum(), unsent.cumsum()
        fitting = (entries <= self._room) & (words + tokens <= len(inputs.host["tail"]))
        count = int(np.count_nonzero(fitting))
        assert count, "any one read fits the buffers"

        inputs.wait()
        end = inputs.put(inputs.tail_start, b"".join(blobs[:count]))
        edits_at = inputs.tail_start + words - work.edit_words
        at.edits[:] = edits_at * (work.edit_words > 0)
        at.penalties[:] = (edits_at - work.penalty_words) * (work.penalty_words > 0)
        if kept:
            at.unsent[:] = end + tokens - unsent
            end = inputs.put(end, self._unsent_tokens(kept, count, at))
        at.row[:count], at.target[:count] = reads.rows[:count], reads.targets[:count]
        at.keep[:count], at.alternatives[:] = reads.keeps[:count], entries - work.alternatives
        at.picks[:] = at.alternatives - picks
        inputs.host["orders"][:, :count], inputs.host["orders"][:, count:] = orders[:, :count], 0
        inputs.host["draws"][:count] = table[:count, _WORK:]
        inputs.host["draws"][:count, -1] = reads.positions[:count]

        inputs.upload(end)
        self.works[bisect_left(self._sizes, count)]()
        self._results.download(used := int(entries[count - 1]) * _ENTRY_WORDS)
        return count, partial(self._unpack, orders[:, :count], used)

    def _find_histories(
        self, histories: Sequence["Ints | None"], positions: Words, at: _Places[Words]
    ) -> _Kept | None:
        """Notes in `at` how long each is, and how much of it the device has."""
        if not (kept := [each for each in histories if each]):
            return None
        reads = np.flatnonzero(np.fromiter(map(bool, histories), bool))
        # A row that has just failed lacks its last token.
        lengths = np.minimum(positions[reads], np.fromiter(map(len, kept), np.int32))
        regions, at.sent[reads] = self._histories.find(kept, lengths)
        at.length[reads] = lengths
        return _Kept(kept, reads, regions)

    def _unsent_tokens(self, kept: _Kept, count: int, at: _Places[Words]) -> bytes:
        """Those of the first `count` reads, whose histories get their places in `at`."""
        reads = kept.reads[: kept.reads.searchsorted(count)]
        lengths, regions = at.length[reads], kept.regions[: len(reads)]
        at.history[reads] = self._histories.fill(kept.histories, lengths, regions)
        spans = zip(kept.histories, at.sent[reads].tolist(), lengths.tolist(), strict=False)
        return b"".join([each[sent:length] for each, sent, length in spans])

    def _find(self, size: int) -> None:
        inputs, entries = self._inputs, self._results.on_device
        orders = inputs.device["orders"][:, :size]
        work, at = _Work(*orders[:_WORK]), _Places(*orders[_WORK:])
        logits = self._logits_of(at.row)  # [size, vocab]
        own = torch.empty_like(logits)
        rowwise.log_softmax(logits, own, work.reported)
        rowwise.log_softmax(logits, logits, work.candidates)
        spans = penalties.Spans(at.history, at.sent, at.length, at.unsent)
        penalties.penalise(
            logits, at.penalties, inputs.on_device, spans, self._histories.on_device, self._counts
        )
        edits.edit(logits, at.edits, inputs.on_device)
        if self._hears:
            rowwise.pool(logits, work.pooled_from)
            rowwise.log_softmax(logits, own, work.renormalised)
        sampling.sample(logits, inputs.device["draws"], work.drawn, at.picks, entries)
        rowwise.top_k(logits, work.candidates, at.picks, entries)
        rowwise.top_k(own, work.alternatives, at.alternatives, entries)
        rowwise.look_up(own, work.reported, at.target, at.picks, entries)
        tokens = entries.view(-1, _ENTRY_WORDS)[:, 0].index_select(0, at.picks)
        self.drawn.index_copy_(0, at.keep.long(), tokens.clamp_(min=0))

    def _unpack(self, orders: Words, words: int) -> list[list[Choice]]:
        self._results.wait()
        work, at = _Work(*orders[:_WORK]), _Places(*orders[_WORK:])
        entries = self._results.on_host[:words].reshape(-1, _ENTRY_WORDS)
        firsts = entries[at.picks, 0]
        fields: Any = zip(firsts.tolist(), repeat(None), repeat(0.0))
        answers = [[choice] for choice in map(tuple.__new__, repeat(Choice), fields)]
        if not len(others := np.flatnonzero(work.candidates | work.reported | (firsts < 0))):
            return answers
        tokens = entries[:, 0].tolist()
        values, own = entries.view(np.float32)[:, 1:].T.tolist()
        columns = work.candidates, work.reported, work.alternatives, at.target, at.picks
        for index, (candidates, reported, alternatives, target, first) in zip(
            others.tolist(), np.stack(columns, 1)[others].tolist(), strict=True
        ):
            end = first + max(candidates, 1)
            best = tuple((tokens[n], values[n]) for n in range(end, end + alternatives))
            answers[index] = choices = []
            for n in range(first, end):
                logprob = Logprob(own[n], best) if reported else None
                if target >= 0:
                    choices.append(Choice(target, logprob))
                elif not candidates and tokens[n] >= 0:
                    choices.append(Choice(tokens[n], logprob))
                elif candidates and math.isfinite(values[n]):
                    choices.append(Choice(tokens[n], logprob, values[n]))
        return answers
