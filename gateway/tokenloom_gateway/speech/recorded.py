"""Goes through a whole recording. Its windows are cut by the speech alone, so many run at once."""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenloom.runtime.errors import invalid
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.speech import windows
from tokenloom_gateway.speech.activity import BLOCK, Activity
from tokenloom_gateway.speech.audio.recording import Recording
from tokenloom_gateway.speech.audio.samples import RATE
from tokenloom_gateway.speech.runner import Hypothesis
from tokenloom_gateway.speech.segments import Segment
from tokenloom_gateway.speech.silero import FRAME
from tokenloom_gateway.speech.transcript import Deltas, Transcript
from tokenloom_gateway.speech.windows import WINDOW, Clip, Window

_LEAD_IN = 64 * FRAME  # For the voice-activity model to get used to the room.
_BEAMS = 5  # For a long file, as in Whisper's own command. A clip is greedy, as in transformers.
_MOST_UNDER_WAY = 16
_MOST_UNSENT = 64  # One slow window does not hold up those after it, but a slow reader does.


class Lookahead:
    """Bounds the windows that files have under way beyond the first of each."""

    def __init__(self, windows: int):
        self._free = windows
        self._sequences: Counter[str] = Counter()  # By caller.

    def has_room(self, caller: Caller, sequences: int) -> bool:
        """They fill only what a key's limit leaves, and never have its next request refused."""
        return self._free > 0 and self._sequences[caller.name] + sequences <= caller.room

    def lend(self, caller: Caller, sequences: int, until: asyncio.Future[Any]) -> None:
        def give_back(_: object) -> None:
            self._free += 1
            self._sequences -= Counter({caller.name: sequences})

        self._free -= 1
        self._sequences[caller.name] += sequences
        until.add_done_callback(give_back)


@dataclass(eq=False)
class _Pending:
    window: Window
    guess: Hypothesis | None = None  # Set: it has tokens that the caller has not seen.
    task: asyncio.Task[list[Segment]] = field(init=False)


class FileTranscription:
    """One call's way through a recording."""

    def __init__(self, recording: Recording, transcript: Transcript, lookahead: Lookahead):
        self._recording = recording
        self._transcript = transcript
        self._lookahead = lookahead
        config = transcript.config
        long = len(recording) > WINDOW
        self._timestamps = config.timestamps or config.word_timestamps or long
        self._beams = config.num_beams or (_BEAMS if long and not config.temperature else 1)
        self._queued: deque[_Pending] = deque()  # In order, until they are sent.
        self._news = asyncio.Event()  # For the loop that sends.
        self._room = asyncio.Event()  # For the one that starts windows.

    async def deltas(self) -> Deltas:
        transcript, queued = self._transcript, self._queued
        transcript.duration = len(self._recording)
        if transcript.position > transcript.duration:
            start, end = transcript.config.start, transcript.duration / RATE
            raise invalid(f"start is {start:g} s, and the audio ends at {end:g} s")
        yield transcript.report()
        starting = asyncio.create_task(self._start_windows())
        starting.add_done_callback(self._wake)
        try:
            while transcript.position < transcript.duration:
                if queued and queued[0].task.done():
                    pending = queued.popleft()
                    self._room.set()
                    yield transcript.settle(pending.window, pending.task.result())
                elif queued and (guess := queued[0].guess):
                    queued[0].guess = None
                    yield transcript.guess(queued[0].window, guess)
                else:
                    if starting.done():
                        starting.result()
                    self._news.clear()
                    await self._news.wait()
        finally:
            tasks = [starting, *(pending.task for pending in queued)]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        yield transcript.report(last=True)

    async def _start_windows(self) -> None:
        transcript, queued = self._transcript, self._queued
        start = transcript.position
        while start < transcript.duration:
            pending = _Pending(await self._window_at(start))
            while not self._may_start():
                self._room.clear()
                await self._room.wait()
            pending.task = asyncio.create_task(self._read(pending, start))
            if self._under_way():
                self._lookahead.lend(transcript.caller, self._beams, until=pending.task)
            pending.task.add_done_callback(self._wake)
            queued.append(pending)
            start += pending.window.end

    def _under_way(self) -> int:
        return sum(not each.task.done() for each in self._queued)

    def _may_start(self) -> bool:
        if len(self._queued) >= _MOST_UNSENT or self._under_way() >= _MOST_UNDER_WAY:
            return False
        caller = self._transcript.caller
        return not self._under_way() or self._lookahead.has_room(caller, self._beams)

    async def _window_at(self, start: int) -> Window:
        """No earlier window counts, so a call that resumes here cuts the same one."""
        caller, lead_in = self._transcript.caller, min(start // FRAME * FRAME, _LEAD_IN)
        before = Activity(caller)
        await before.extend(await self._recording.read(start - lead_in, lead_in))
        activity, left = Activity(caller, before.state), len(self._recording) - start
        while True:
            await activity.extend(await self._recording.read(start + activity.length, BLOCK))
            ended = activity.length == left
            if ended or activity.length > WINDOW:
                skips = self._transcript.skips
                if window := windows.first(activity.probabilities, activity.length, skips, ended):
                    return window

    async def _read(self, pending: _Pending, start: int) -> list[Segment]:
        transcript, window = self._transcript, pending.window
        if not window.pieces:
            return []

        def watch(heard: Hypothesis) -> None:
            speech = heard.no_speech_probability <= transcript.no_speech_threshold
            if transcript.config.partials and speech:
                pending.guess = heard
                self._news.set()

        async def previous() -> str:
            language, earlier = transcript.language, list(self._queued)
            for each in reversed(earlier[: earlier.index(pending)]):
                if found := await asyncio.shield(each.task):
                    return found[-1].heard.language
            return language

        pieces = [await self._recording.read(start + p.start, p.length) for p in window.pieces]
        clip = Clip(np.concatenate(pieces), window.probabilities, transcript.skips)
        del pieces
        refiner = transcript.refiner(self._timestamps, self._beams, watch=watch)
        return await refiner.read(clip, previous)

    def _wake(self, _: object) -> None:
        self._news.set()
        self._room.set()
