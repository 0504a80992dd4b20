"""Splits timed text into the pieces between which a line may break, and rates each break."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from tokenloom.client.transcripts import Segment

_CLOSERS = r"""["'”’“‘»«)\]}」』）】》〉 ]*$"""  # noqa: RUF001
_SENTENCE_END = re.compile(f"[.!?…。！？｡؟۔।॥։።။។]{_CLOSERS}")  # noqa: RUF001
_CLAUSE_END = re.compile(f"([,;:.—–、，；：､،؛၊།]|--){_CLOSERS}")  # noqa: RUF001
_ABBREVIATION = re.compile(r"\W*(Mrs?|Ms|Dr|Prof|St|Sra?|Mme|Nr|vs|[A-HJ-Z]|(\w\.)+[^\W\d])\.")
_NEVER_FIRST = frozenset(
    ".,;:!?…%。．，、；：！？％｡､・؟،؛۔।॥။၊។་།ๆฯໆ々ーゝゞヽヾぁぃぅぇぉっゃゅょァィゥェォッャュョ"  # noqa: RUF001
)
_NEVER_LAST = frozenset("¿¡")
_OPENING_QUOTES, _CLOSING_QUOTES = frozenset('"“‘'), frozenset('"”’')  # noqa: RUF001
# Thai, Lao, Tibetan, Myanmar and Khmer. Chinese and Japanese are told by their width.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff]")
_HANGUL = re.compile("[\u1100-\u11ff\u3130-\u318f\uac00-\ud7ff]")
# Besides marks: joiners, Thai and Lao final vowels, Hangul jamo, kana voicing, skin tones, tags.
_JOINS_PREVIOUS = re.compile(
    "[\u200c\u200d\u0e30\u0e32\u0e33\u0eb0\u0eb2\u0eb3\u1160-\u11ff\uff9e\uff9f"
    "\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]"
)
# The joiner, Thai and Lao vowels that are written first, and signs that stack two consonants.
_JOINS_NEXT = re.compile("[\u200d\u0e40-\u0e44\u0ec0-\u0ec4\u094d\u09cd\u1039\u17d2]")
_WIDE = ("W", "F")
_SHORT_WORD = 3  # Letters. Most such words are articles and prepositions.
_CLEAR_PAUSE_MS = 600


class Gap(Enum):
    """What a break before a piece would fall between."""

    PHRASES = auto()  # Where a script without spaces has one, or a new segment.
    WORDS = auto()
    CHARACTERS = auto()  # In a script without spaces.
    LETTERS = auto()  # Only in a word that is longer than a line.
    PUNCTUATION = auto()  # And what it belongs to. Only if a line is too short for both.


_COSTS = {Gap.PHRASES: 1, Gap.WORDS: 4, Gap.CHARACTERS: 6, Gap.LETTERS: 10, Gap.PUNCTUATION: 1000}


@dataclass(slots=True)
class Piece:
    text: str
    width: int
    start: int  # Milliseconds.
    end: int
    spaced: bool  # A space comes before it, unless it starts a line.
    gap: Gap


def width_of(text: str) -> int:
    """In columns: a wide character takes two, and a combining mark none."""
    if text.isascii():
        return len(text)
    shown = (char for char in text if unicodedata.category(char) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(char) in _WIDE else 1 for char in shown)


def text_of(pieces: Sequence[Piece]) -> str:
    return "".join(" " * piece.spaced + piece.text for piece in pieces).lstrip(" ")


def ends_sentence(piece: Piece, following: Piece | None = None) -> bool:
    if not _SENTENCE_END.search(piece.text) or _ABBREVIATION.fullmatch(piece.text):
        return False
    return not (following and following.text[0].islower())


def break_cost(before: Piece, after: Piece) -> float:
    """0 at the end of a sentence, 1 at that of a clause, and 4 between two plain words."""
    cost: float = _COSTS[after.gap]
    if after.gap in (Gap.LETTERS, Gap.PUNCTUATION):
        return cost
    if ends_sentence(before, after):
        return 0
    if _ABBREVIATION.fullmatch(before.text):
        cost += 4
    elif _CLAUSE_END.search(before.text):
        cost = 1
    elif after.spaced and len(before.text) <= _SHORT_WORD and before.text.lower().islower():
        cost += 2
    return cost * (1 - 0.8 * min((after.start - before.end) / _CLEAR_PAUSE_MS, 1))


def graphemes(segment: Segment, previous: Piece | None) -> list[Piece]:
    """A piece for each character with its marks. Times never go back, not even to `previous`."""
    pieces: list[Piece] = []
    now, spaced = previous.end if previous else 0, False
    for char, start, end, opens_word in _timed_characters(segment):
        if char.isspace():
            spaced = True
            continue
        start = max(start, now)
        now = max(end, start)
        if pieces and not spaced and _combines(pieces[-1].text[-1], char):
            pieces[-1].text += char
            pieces[-1].width += width_of(char)
            pieces[-1].end = now
            continue
        last = pieces[-1].text if pieces else previous.text if previous else " "
        gap = _gap(last, char, spaced, opens_word)
        if not pieces and gap is Gap.LETTERS:  # Two segments never share a word.
            gap, spaced = Gap.WORDS, True
        elif not pieces and gap is Gap.WORDS and not spaced:
            gap = Gap.PHRASES
        pieces.append(Piece(char, width_of(char), start, now, spaced, gap))
        spaced = False
    _keep_guillemets(pieces)
    return pieces


def unbreakable(pieces: Sequence[Piece], line_width: int) -> list[Piece]:
    """Joins what should stay on one line, as far as it fits on one."""
    joined: list[Piece] = []
    for word in _runs(pieces, (Gap.LETTERS, Gap.PUNCTUATION)):
        if (whole := _join(word)).width <= line_width:
            joined.append(whole)
            continue
        for letter in _runs(word, (Gap.PUNCTUATION,)):
            joined += [whole] if (whole := _join(letter)).width <= line_width else letter
    return joined


def _keep_guillemets(pieces: list[Piece]) -> None:
    """French sets them off with spaces. German does not, and points them the other way."""
    for index, piece in enumerate(pieces):
        following = pieces[index + 1] if index + 1 < len(pieces) else None
        if piece.text == "«" and (piece.spaced or not index) and following:
            following.gap = Gap.PUNCTUATION
        elif piece.text == "»" and not (following and following.gap is Gap.LETTERS):
            piece.gap = Gap.PUNCTUATION


def _runs(pieces: Sequence[Piece], inside: tuple[Gap, ...]) -> list[list[Piece]]:
    runs: list[list[Piece]] = []
    for piece in pieces:
        if runs and piece.gap in inside:
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


def _join(run: list[Piece]) -> Piece:
    text, first = text_of(run), run[0]
    return Piece(text, width_of(text), first.start, run[-1].end, first.spaced, first.gap)


def _timed_characters(segment: Segment) -> Iterator[tuple[str, int, int, bool]]:
    """Spreads each word's time over its characters, or the segment's if it has no words."""
    words = [(word.text, word.start, word.end) for word in segment.words]
    if "".join(text for text, _, _ in words).split() != segment.text.split():
        words = [(segment.text, segment.start, segment.end)]
    for text, start, end in words:
        step, done = (end - start) / (len("".join(text.split())) or 1), 0
        for char in text:
            begins = start + done * step
            yield char, round(begins * 1000), round((begins + step) * 1000), not done
            done += not char.isspace()


def _combines(last: str, char: str) -> bool:
    return unicodedata.category(char)[0] == "M" or bool(
        _JOINS_PREVIOUS.match(char) or _JOINS_NEXT.match(last)
    )


def _gap(last: str, char: str, spaced: bool, opens_word: bool) -> Gap:
    kind, last_kind = unicodedata.category(char), unicodedata.category(last[-1])
    if kind == "Pe" or last_kind == "Ps" or char in _NEVER_FIRST or last[-1] in _NEVER_LAST:
        return Gap.PUNCTUATION
    unspaced = _is_unspaced(last[0]), _is_unspaced(char)
    if spaced:
        return Gap.PHRASES if all(unspaced) else Gap.WORDS
    if char in _CLOSING_QUOTES or last in _OPENING_QUOTES or _combines(last[-1], char):
        return Gap.PUNCTUATION
    if not any(unspaced):
        return Gap.LETTERS
    return Gap.WORDS if opens_word else Gap.CHARACTERS


def _is_unspaced(char: str) -> bool:
    """Whether its script is written without spaces between words."""
    wide = unicodedata.east_asian_width(char) in _WIDE
    return not _HANGUL.match(char) if wide else bool(_UNSPACED.match(char))
