"""Runs a step as one transfer to the device, two graphs, and one transfer back.

The first graph is the forward pass, padded to a size of the ladder. The second is the head and the
readout, padded likewise to cover the rows that are read. Lengths are only ever data.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch

from tokenloom_model.backends.cuda import edits
from tokenloom_model.backends.cuda.cache import copy_blocks
from tokenloom_model.backends.cuda.runner import graphs, reads
from tokenloom_model.backends.cuda.runner.buffers import Inputs, Mirror
from tokenloom_model.backends.cuda.runner.reads import ENTRY_WORDS, Order, Packed, Read
from tokenloom_model.backends.ops import FlatBatch, StepLimits, TextModel
from tokenloom_model.cache.pool import BLOCK_SIZE, blocks_for
from tokenloom_model.cache.state import Segment
from tokenloom_model.runners.chunks import flatten, segment_table
from tokenloom_model.scheduling.plan import Runner, Step
from tokenloom_model.scheduling.queries import ChunkOutput

# Room for edits, and for results, beyond the most that one read can take. A step that needs more
# reads its logits in several rounds.
_SPARE_WORDS = 1 << 21
_BY_TOKEN = ("token_ids", "positions", "rotary_rows")


class StaticRunner(Runner):
    overlaps = True

    def __init__(
        self,
        model: TextModel,
        device: torch.device,
        blocks: int,
        limits: StepLimits,
        spare_words: int = _SPARE_WORDS,
    ):
        self._model, self._limits = model, limits
        self._cache, groups = model.new_cache(blocks), len(model.layout.groups)
        zeros = torch.zeros(2, dtype=torch.int32, device=device)
        self._state_blocks = model.layout.state_blocks
        self._no_segment = segment_table([(0, Segment(0))], self._state_blocks)
        padding = FlatBatch(
            *(zeros[:1], zeros[:1], zeros, zeros[:1, None].repeat(1, groups)),
            segments=self._no_segment.to(device),
        )
        hidden = model.forward(padding, self._cache)
        self._vocab_size = model.logits(hidden).shape[1]
        self._hidden = hidden.new_zeros((limits.tokens, hidden.shape[1]))

        tokens, sequences = limits.tokens, min(limits.sequences, limits.tokens)
        self._most_blocks = blocks_for(limits.context) * groups
        self._inputs = Inputs(
            dict.fromkeys(_BY_TOKEN, (tokens,))
            | {"starts": (sequences + 1,), "copy_count": (1,), "copies": (sequences * groups, 2)}
            | {"segments": (self._most_segments(tokens), self._no_segment.shape[1])}
            | reads.shapes(tokens),
            # The block table, column by column so that unused columns are not sent; then edits.
            self._most_blocks * sequences + edits.most_words(self._vocab_size) + spare_words,
            device,
        )
        self._room = 2 * self._vocab_size + spare_words // ENTRY_WORDS
        self._results = Mirror(self._room * ENTRY_WORDS, device)

        # The inputs are all zeros, which is a step of nothing but padding.
        self._sizes = graphs.ladder(tokens)
        works: list[graphs.Work] = [
            partial(work, size) for size in self._sizes for work in (self._forward, self._read)
        ]
        replays = graphs.capture(works[::-1], device)[::-1]
        self._forwards, self._readouts = replays[::2], replays[1::2]

    def run(self, step: Step) -> list[ChunkOutput]:
        return self.start(step)()

    def start(self, step: Step) -> Callable[[], list[ChunkOutput]]:
        rung = bisect_left(self._sizes, sum(chunk.end - chunk.start for chunk in step.chunks))
        words = self._stage(step, self._sizes[rung])
        wanted, outputs = reads.list_reads(step.chunks)
        packed = self._send(wanted, words)
        self._forwards[rung]()
        self._fetch(packed)
        return partial(self._finish, wanted, packed, outputs)

    def _finish(
        self, wanted: list[Read], packed: Packed, outputs: list[ChunkOutput]
    ) -> list[ChunkOutput]:
        while True:
            self._results.wait()
            reads.unpack(wanted, packed, self._results.on_host)
            if not (wanted := wanted[len(packed.orders) :]):
                return outputs
            packed = self._send(wanted, self._inputs.tail_start)
            assert packed.orders, "any one read fits the buffers"
            self._fetch(packed)

    def _stage(self, step: Step, size: int) -> int:
        """Writes the forward pass's inputs, and returns how many words are then in use."""
        host, batch = self._inputs.host, flatten(step.chunks, state_blocks=self._state_blocks)
        by_token = batch.token_ids, batch.positions, batch.rotary_positions
        for name, values in zip(_BY_TOKEN, by_token, strict=True):
            host[name][: len(values)] = values.numpy()
            host[name][len(values) : size] = 0
        table = batch.block_table.numpy()
        count, columns = table.shape
        host["starts"][: count + 1] = batch.starts.numpy()
        host["starts"][count + 1 :] = host["starts"][count]
        if (segments := batch.segments) is not None:
            host["segments"][: len(segments)] = segments.numpy()
            host["segments"][len(segments) : self._most_segments(size)] = self._no_segment.numpy()
        host["copy_count"][0] = len(step.copies)
        if step.copies:
            host["copies"][: len(step.copies)] = step.copies
        assert columns <= self._most_blocks
        sequences = min(size, self._limits.sequences)
        host["tail"][: columns * sequences].reshape(columns, sequences)[:, :count] = table.T
        return self._inputs.tail_start + int(columns * sequences)

    def _most_segments(self, tokens: int) -> int:
        """A chunk has one, and another for each end of a block at which it takes a snapshot."""
        most = 2 * min(tokens, self._limits.sequences) + tokens // BLOCK_SIZE
        return most if self._state_blocks else 0

    def _send(self, wanted: list[Read], words: int) -> Packed:
        packed = reads.pack(wanted, self._inputs, words, self._room, self._vocab_size)
        self._inputs.upload(packed.words)
        return packed

    def _fetch(self, packed: Packed) -> None:
        if packed.orders:
            self._readouts[bisect_left(self._sizes, len(packed.orders))]()
            self._results.download(packed.entries * ENTRY_WORDS)

    def _forward(self, size: int) -> None:
        device, sequences = self._inputs.device, min(size, self._limits.sequences)
        copy_blocks(self._cache.blocks, device["copy_count"], device["copies"])
        table = device["tail"][: self._most_blocks * sequences].view(-1, sequences).T
        batch = FlatBatch(
            *(device["token_ids"][:size], device["positions"][:size]),
            *(device["starts"][: sequences + 1], table),
            rotary_rows=device["rotary_rows"][:size],
            segments=device["segments"][: self._most_segments(size)],
        )
        self._hidden[:size] = self._model.forward(batch, self._cache)

    def _read(self, size: int) -> None:
        orders = Order(*self._inputs.device["orders"][:, :size])
        logits = self._model.logits(self._hidden.index_select(0, orders.row))  # [size, vocab]
        reads.find(logits, orders, self._inputs, self._results.on_device)
