"""Splits what the model wrote for a clip into segments, at its timestamp tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tokenloom.v1.tokenizer_pb2 import SpeechControls
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.clips import Clip
from tokenloom_gateway.speech.listener import STEP, Heard
from tokenloom_gateway.speech.words import Token, Word, words_of


@dataclass(frozen=True)
class Segment:
    span: Span  # In samples from the window's beginning.
    text: str
    tokens: list[int]  # With its timestamps.
    words: list[Word]
    heard: Heard


def segments_of(
    heard: Heard, clip: Clip, controls: SpeechControls, bytes_of: Callable[[int], bytes]
) -> list[Segment]:
    """A segment lasts from its first word to its last, which is truer than its timestamps."""
    edges = [0, *heard.token_ends]
    times = [min(clip.start + edge * STEP, clip.span.end) for edge in edges]
    segments = []
    for indices in _runs(heard.tokens, controls.first_timestamp):
        tokens = heard.tokens[indices.start : indices.stop]
        spelt = {i: bytes_of(token) for i in indices if (token := heard.tokens[i]) < controls.end}
        if not (text := b"".join(spelt.values()).decode(errors="replace")).strip():
            continue
        if heard.token_ends:
            timed = [Token(spelt[i], Span(*times[i : i + 2]), heard.logprobs[i]) for i in spelt]
            words = words_of(timed, clip.phrases)
            span = Span(words[0].span.start, words[-1].span.end)
        else:
            words, span = [], _stated(tokens, clip, controls.first_timestamp)
        segments.append(Segment(span, text, tokens, words, heard))
    return segments


def in_order(segments: Sequence[Segment]) -> list[Segment]:
    """Parts that were heard apart may overlap a little. No time runs back after this."""
    latest = 0

    def later(span: Span) -> Span:
        nonlocal latest
        start, latest = max(span.start, latest), max(span.end, latest)
        return Span(start, latest)

    ordered = []
    for segment in segments:
        words = [replace(word, span=later(word.span)) for word in segment.words]
        span = Span(words[0].span.start, latest) if words else later(segment.span)
        ordered.append(replace(segment, span=span, words=words))
    return ordered


def joined(first: Segment, second: Segment) -> Segment:
    return Segment(
        Span(first.span.start, second.span.end),
        first.text + second.text,
        first.tokens + second.tokens,
        first.words + second.words,
        second.heard if second.heard.unreliable else first.heard,
    )


def _runs(tokens: list[int], first_timestamp: int) -> Iterator[range]:
    """A timestamp after text closes a segment. The last may have none."""
    start = 0
    for end in range(2, len(tokens) + 1):
        if tokens[end - 2] < first_timestamp <= tokens[end - 1]:
            yield range(start, end)
            start = end
    yield range(start, len(tokens))


def _stated(tokens: list[int], clip: Clip, first_timestamp: int) -> Span:
    start, end = (
        min(clip.start + (token - first_timestamp) * STEP, clip.span.end)
        if token >= first_timestamp
        else edge
        for token, edge in zip((tokens[0], tokens[-1]), clip.span, strict=True)
    )
    return Span(start, end)
