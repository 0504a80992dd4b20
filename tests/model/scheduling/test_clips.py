import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.fake_runner import FakeRunner, fake_engine
from tests.support.rows import answer, beams, drain, greedy, sent_by, updates
from tokenloom_model.cache.clip import SAMPLE_RATE, Clip
from tokenloom_model.cache.pool import BLOCK_SIZE, BlockPool
from tokenloom_model.engine import Engine
from tokenloom_model.scheduling.scheduler import Scheduler

POSITIONS, CLIP_BLOCKS = 40, 3


class FakeListener(FakeRunner):
    """Fills a clip's blocks with its length, and holds one clip's work in progress."""

    def __init__(self, blocks):
        super().__init__(blocks)
        self.work = []  # For each step.
        self.encoded = []  # The identity of each clip's samples, in order of finishing.
        self._under_way = None

    def run(self, step):
        readings = super().run(step)
        for chunk in step.chunks:
            assert [self.cache[block] for block in chunk.audio.blocks] == self._contents(
                chunk.audio
            )
        for audio, start, end in step.encodings:
            assert start == 0 or self._under_way == (audio, start)
            self._under_way = audio, end
            if end == POSITIONS:
                self.encoded.append(id(audio.samples))
                for block, contents in zip(audio.blocks, self._contents(audio), strict=True):
                    self.cache[block] = contents
        self.work.append(sum(each.end - each.start for each in (*step.chunks, *step.encodings)))
        return readings

    def _contents(self, audio):
        return [[(len(audio.samples), index)] * BLOCK_SIZE for index in range(CLIP_BLOCKS)]


def listening(blocks=256, step_tokens=16, max_sequences=64, max_unused=None):
    scheduler = Scheduler(BlockPool(blocks, max_unused=max_unused), step_tokens, max_sequences)
    return Engine(scheduler, FakeListener(blocks))


def hearing(seconds, row, scope=b""):
    row.clip = Clip(bytes(round(seconds * SAMPLE_RATE) * 2), scope, POSITIONS)
    row.sequences[0].scope = row.clip.digest
    return row


lengths = st.integers(1, 30)
makers = st.one_of(
    st.builds(lambda p, n: lambda: greedy([1] * p, n), lengths, lengths),
    st.builds(lambda p, n: lambda: beams([1] * p, n, 3, [3]), lengths, lengths),
)
# A row, its clip's seconds, the step at which it arrives, and the steps until it is cancelled.
requests = st.tuples(makers, st.integers(0, 3), st.integers(0, 30), st.none() | st.integers(0, 20))


@settings(max_examples=100)
@given(
    st.lists(requests, max_size=8),
    st.integers(0, 12),
    st.integers(1, 90),
    st.sampled_from([None, 0, 4]),
)
def test_under_any_traffic_each_row_attends_to_its_own_clip(traffic, spare, step_tokens, cache):
    rows = [hearing(seconds, make()) for make, seconds, _, _ in traffic]
    for row, (_, _, arrival, _) in zip(rows, traffic, strict=True):
        sent_by("ab"[arrival % 2], row)
    blocks = max((row.peak_blocks for row in rows), default=1) + CLIP_BLOCKS + spare
    engine = listening(blocks, step_tokens, 8, cache)
    events, step = [], 0
    while step <= 30 or not engine.scheduler.idle:
        for row, (_, _, arrival, patience) in zip(rows, traffic, strict=True):
            if step == arrival:
                engine.scheduler.add(row)
            if patience is not None and step == arrival + patience:
                engine.scheduler.remove(row)
        events += engine.step()
        step += 1
        assert step < 20_000

    for row, (make, _, _, patience) in zip(rows, traffic, strict=True):
        assert row.finished or patience is not None
        if row.finished:
            assert answer(events, row) == answer(drain(fake_engine(alone := make())), alone)
    assert max(engine.runner.work, default=0) <= step_tokens
    assert engine.scheduler.blocks.available == blocks


def test_a_decoding_row_gets_a_token_in_every_step_while_others_are_encoded():
    engine = listening()
    engine.scheduler.add(first := hearing(9, greedy([1], 100)))
    while not updates(engine.step()):
        pass
    for seconds in (1, 2, 3):
        engine.scheduler.add(hearing(seconds, greedy([1], 1)))
    while len(engine.runner.encoded) < 4:
        assert first in [update.row for update in updates(engine.step())]


@pytest.mark.parametrize(("requests", "work"), [(1, 1 + 5), (2, 1 + 10), (4, 15)])
def test_beside_a_decoding_request_each_waiting_one_adds_a_third_of_a_step(requests, work):
    engine = listening(step_tokens=15)
    engine.scheduler.add(hearing(9, greedy([1], 100)))
    while not updates(engine.step()):
        pass
    assert engine.runner.work[0] == 15
    for index in range(4):
        (row := hearing(index + 1, greedy([1], 1))).request = index % requests
        engine.scheduler.add(row)
    engine.step()
    assert engine.runner.work[-1] == work


def test_a_short_clip_behind_fifteen_long_ones_finishes_first():
    engine = listening()
    rows = [hearing(20 + index / 2, greedy([1], 60)) for index in range(15)]
    rows.append(hearing(2, greedy([1], 8)))
    for row in rows:
        assert engine.scheduler.has_room
        engine.scheduler.add(row)
        if row is rows[0]:
            engine.step()
    assert not engine.scheduler.has_room
    assert next(update.row for update in updates(drain(engine)) if update.finish) is rows[-1]


@pytest.mark.parametrize("newcomer", ["b", "a"])
def test_a_clip_waits_for_at_most_two_of_a_request_with_many(newcomer):
    engine = listening(max_sequences=12)
    many = [hearing(1 + index / 10, greedy([1], 60)) for index in range(16)]
    for row in sent_by("a", *many, together=True):
        engine.scheduler.add(row)
    for _ in range(4):
        engine.step()
    before = len(engine.runner.encoded)
    drain(engine, *sent_by(newcomer, late := hearing(30, greedy([1], 1))))
    assert engine.runner.encoded.index(id(late.clip.samples)) - before <= 2


def test_a_stream_of_short_clips_cannot_starve_a_long_one():
    engine = listening(step_tokens=POSITIONS)
    engine.scheduler.add(long := hearing(30, greedy([1], 1)))
    arrivals = 0
    while not long.finished:
        while engine.scheduler.has_room:
            arrivals += 1
            engine.scheduler.add(hearing(arrivals / 1000, greedy([1], 1)))
        engine.step()
        assert arrivals < 100
    assert engine.runner.encoded.index(id(long.clip.samples)) > 15


def test_only_the_same_audio_in_the_same_scope_is_found_in_the_cache():
    engine, prompt = listening(), [1] * 40
    rows = [
        hearing(seconds, greedy(prompt, 2), scope)
        for seconds, scope in [(1, b""), (1, b""), (2, b""), (1, b"another caller")]
    ]
    for row in rows:
        drain(engine, row)
    assert [id(row.clip.samples) in engine.runner.encoded for row in rows] == [
        True,
        False,
        True,
        True,
    ]
    assert [row.cached_tokens for row in rows] == [0, 32, 0, 0]
