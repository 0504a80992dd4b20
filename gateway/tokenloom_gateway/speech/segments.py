"""Splits what the model wrote for a clip into segments and words, and times them."""

import codecs
import math
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from tokenloom.v1.tokenizer_pb2 import SpeechControls
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import RATE
from tokenloom_gateway.speech.runner import STEP, Hypothesis
from tokenloom_gateway.speech.windows import Clip

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "MYANMAR", "KHMER", "TIBETAN")
_OPENING = ("Ps", "Pi")  # Unicode's categories of brackets and quotation marks.
_SLACK = RATE * 3 // 10  # How far a word may reach out of its phrase.
_LINGERING = RATE // 5  # A phrase is found to end about this much after it does.
_SHORT_WORD, _FURTHEST_EARLY = RATE // 8, 2 * RATE


class Token(NamedTuple):
    data: bytes
    span: Span
    logprob: float


@dataclass(frozen=True)
class Word:
    text: str
    span: Span
    probability: float


def words_of(tokens: Sequence[Token], phrases: Sequence[Span]) -> list[Word]:
    """In a script without spaces, each token that ends on a whole character is a word."""
    groups: list[list[tuple[str, Sequence[Token]]]] = []
    text = ""  # Of the last group.
    for more, run in _characters(tokens):
        if not groups or (_is_spoken(text) and _starts_a_word(text, more)):
            groups.append([])
            text = ""
        groups[-1].append((more, run))
        text += more
    if len(groups) > 1 and not _is_spoken(text):
        groups[-2:] = [groups[-2] + groups[-1]]
    words = [_word(group, phrases) for group in groups]
    for at in reversed(range(len(words) - 1)):
        if at == 0 or words[at - 1].span.end < words[at].span.start:
            words[at : at + 2] = _out_of_the_pause(words[at], words[at + 1], phrases)
    return words


def _characters(tokens: Sequence[Token]) -> Iterator[tuple[str, Sequence[Token]]]:
    """The shortest runs of tokens that end on a whole character, with their text."""
    decoder, text, first = codecs.getincrementaldecoder("utf-8")("replace"), "", 0
    for count, token in enumerate(tokens, 1):
        text += decoder.decode(token.data, final=count == len(tokens))
        if not decoder.getstate()[0]:
            yield text, tokens[first:count]
            text, first = "", count


def _is_spoken(text: str) -> bool:
    return any(map(str.isalnum, text))


def _is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(_UNSPACED)


def _starts_a_word(before: str, text: str) -> bool:
    first = text[:1]
    if not first or first.isspace():  # French sets a space before some closing marks.
        return _is_spoken(text) or text.strip()[:1] not in tuple("!?:;»%")
    last = next(filter(str.isalnum, reversed(before)))
    opens = first.isalnum() or unicodedata.category(first) in _OPENING
    return opens and (_is_unspaced(first) or _is_unspaced(last))


def _word(group: list[tuple[str, Sequence[Token]]], phrases: Sequence[Span]) -> Word:
    """Punctuation takes no time. The alignment gives it the pause that it stands for."""
    spoken = [token for text, run in group if _is_spoken(text) for token in run] or group[0][1]
    span = _in_speech(Span(spoken[0].span.start, spoken[-1].span.end), phrases)
    probability = fmean(math.exp(token.logprob) for token in spoken)
    return Word("".join(text for text, _ in group), span, probability)


def _overlap(phrase: Span, span: Span) -> int:
    return Span(phrase.start, phrase.end - _LINGERING).within(span).length


def _in_speech(span: Span, phrases: Sequence[Span]) -> Span:
    """With no punctuation beside it, a word is given the pause too."""
    phrase = max(phrases, key=lambda each: _overlap(each, span), default=span)
    if not _overlap(phrase, span):
        return span
    start = phrase.start if span.start < phrase.start - _SLACK else span.start
    return Span(start, phrase.end if span.end > phrase.end + _SLACK else span.end)


def _out_of_the_pause(word: Word, following: Word, phrases: Sequence[Span]) -> tuple[Word, Word]:
    """A sentence's short first word is often aligned with the silence before it."""
    start, end = following.span
    silent = not any(_overlap(phrase, word.span) for phrase in phrases)
    if silent and _SLACK < start - word.span.start < _FURTHEST_EARLY:
        shared = start + min(_SHORT_WORD, (end - start) // 2)
        return replace(word, span=Span(start, shared)), replace(following, span=Span(shared, end))
    return word, following


@dataclass(frozen=True)
class Segment:
    span: Span  # In samples from the window's beginning.
    text: str
    tokens: list[int]  # With its timestamps.
    words: list[Word]
    heard: Hypothesis


def segments_of(
    heard: Hypothesis, clip: Clip, controls: SpeechControls, bytes_of: Callable[[int], bytes]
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
