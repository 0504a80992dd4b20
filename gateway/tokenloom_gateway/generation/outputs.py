"""The output pipeline: detokenizes an output as its tokens arrive, and ends it at a stop string."""

import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Protocol

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_gateway.dispatch.vocabulary import BYTE_TOKEN, REPLACEMENT, Vocabulary

_CHARACTER_BYTES = 4
_ENDED_BY_A_TOKEN = (pb.FINISH_REASON_EOS, pb.FINISH_REASON_STOP)


class TextSource(Protocol):
    """As a Detokenizer."""

    def push(self, ids: Iterable[int]) -> str: ...

    def unsettled(self) -> str: ...

    def rest(self) -> str: ...


class Detokenizer:
    """Turns ids into text piece by piece. The pieces join to the text of all ids at once."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int] = ()):
        self._vocabulary = vocabulary
        self._restart(anchor := vocabulary.anchor(prompt))
        self._settled = bool(anchor)  # The window is one token, and all its text is sent.

    def _restart(self, window: list[int]) -> None:
        self._window = window  # The last settled token, then those whose text may still change.
        self._sent = len(self._vocabulary.decode(window))  # Characters of the window's text.
        # Set: it stands in for the window, which is then out of date.
        self._last: int | None = None

    def push(self, ids: Iterable[int]) -> str:
        """Returns the text that no later token can change."""
        text, known = "", self._vocabulary.whole_texts
        for token in ids:
            if self._settled and token in known:
                text += known[token]
                self._last = token
            else:
                text += self._push(token)
        return text

    def _push(self, token: int) -> str:
        if (spelling := self._vocabulary.spelling(token)) is None:
            return ""
        if self._last is not None:
            self._restart([self._last])
        self._window.append(token)
        self._settled = False
        if BYTE_TOKEN.fullmatch(spelling):
            return ""  # A run of fallback bytes is decoded as one: a bad byte later spoils all.
        text = self._vocabulary.decode(self._window)
        settled = text.removesuffix(REPLACEMENT)  # That may be the start of a character.
        piece = settled[self._sent :]
        if settled == text:
            self._restart([token])
            self._settled = bool(spelling)
            self._vocabulary.learn_whole_text(token)
        elif len(self._window) > 2 * _CHARACTER_BYTES:
            # A long run of bytes that are no text. Only its last character can still change.
            self._restart(self._window[-_CHARACTER_BYTES:])
            self._sent -= 1
        else:
            self._sent += len(piece)
        return piece

    def unsettled(self) -> str:
        """The whole characters that are held back."""
        return self.rest().rstrip(REPLACEMENT)

    def rest(self) -> str:
        """What is held back, as it reads if no more tokens come."""
        return "" if self._settled else self._vocabulary.decode(self._window)[self._sent :]


class StopMatcher:
    """Finds stop strings, holding back only what could be the start of one."""

    def __init__(self, stops: Sequence[str]):
        self._stops = stops
        self._held = ""
        self.stopped = ""  # The one that was found.

    def push(self, text: str, unsettled: str = "") -> str:
        """Returns the text that is safe to send. Of several matches the earliest wins.

        `unsettled` follows `text` and will be pushed again; a match that it completes counts now.
        """
        held = self._held + text
        found = [(at, stop) for stop in self._stops if (at := (held + unsettled).find(stop)) >= 0]
        if found:
            (at, self.stopped), self._held = min(found), ""
            return (held + unsettled)[:at]
        safe = next((at for at in range(len(held)) if self._could_begin(held[at:])), len(held))
        self._held = held[safe:]
        return held[:safe]

    def rest(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


def joined_calls(parts: Iterable[pb.ToolCall]) -> Iterator[pb.ToolCall]:
    for index, group in groupby(parts, lambda part: part.index):
        first, *_ = own = list(group)
        yield pb.ToolCall(
            index=index,
            id=first.id,
            name=first.name,
            arguments="".join(part.arguments for part in own),
            complete=own[-1].complete,
        )


class Joined:
    """The parts of one output, gathered as they come: each would take far more memory apart."""

    def __init__(self, whole: pb.Output):
        self._whole = whole
        self._text, self._reasoning = io.StringIO(newline=""), io.StringIO(newline="")

    def add(self, part: pb.Output) -> None:
        self._whole.MergeFrom(part)
        self._text.write(part.text)
        self._reasoning.write(part.reasoning)

    def finish(self) -> pb.Output:
        self._whole.text, self._whole.reasoning = self._text.getvalue(), self._reasoning.getvalue()
        calls = list(joined_calls(self._whole.tool_calls))
        self._whole.ClearField("tool_calls")
        self._whole.tool_calls.extend(calls)
        return self._whole


class OutputText:
    def __init__(self, detokenizer: TextSource, stops: Sequence[str]):
        self._detokenizer = detokenizer
        self._stops = StopMatcher(stops) if stops else None
        self.finished = False
        self.tokens = 0  # That it has kept.

    @property
    def reasoning_tokens(self) -> int:
        return 0

    def fill(self, output: pb.Output) -> int:
        """Sets the text. Returns how many tokens it keeps: a stop string drops those after it."""
        reason = output.finish_reason
        tokens = output.token_ids[: -1 if reason in _ENDED_BY_A_TOKEN else None]
        if self._stops:
            self._fill_until_stop(output, tokens, self._stops)
            self.finished = bool(output.finish_reason)
        else:
            text, self.finished = self._detokenizer.push(tokens), bool(reason)
            output.text = text + self._detokenizer.rest() if reason else text
        self.tokens += (kept := len(output.token_ids))
        return kept

    def _fill_until_stop(self, output: pb.Output, tokens: list[int], stops: StopMatcher) -> None:
        """Goes token by token, so that the result does not depend on how they were grouped."""
        pieces = []
        for count, token in enumerate(tokens, 1):
            settled = self._detokenizer.push([token])
            pieces.append(stops.push(settled, self._detokenizer.unsettled()))
            if stops.stopped:
                del output.token_ids[count:], output.logprobs[count:], output.alternatives[count:]
                break
        else:
            if output.finish_reason:
                pieces += stops.push(self._detokenizer.rest()), stops.rest()
        if stops.stopped:
            output.finish_reason, output.stop = pb.FINISH_REASON_STOP, stops.stopped
        output.text = "".join(pieces)
