import math

import pytest

from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.segments import Token, words_of

SECOND = 16_000


def tokens(*pieces):
    """Each lasts a second."""
    spelt = (each if isinstance(each, bytes) else each.encode() for each in pieces)
    return [
        Token(data, Span(at * SECOND, (at + 1) * SECOND), math.log(0.5))
        for at, data in enumerate(spelt)
    ]


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ((" It", "'s", " 3", ".", "5", " kilo", "grams", "."), [" It's", " 3.5", " kilograms."]),
        ((" He", " said", ' "', "no", '"', " -", " twice"), [" He", " said", ' "no"', " - twice"]),
        ((" Vraiment", " ?", " «", " Oui", " »"), [" Vraiment ?", " « Oui »"]),
        ((" sch", b"\xc3", b"\xb6n", " da", " ..."), [" schön", " da ..."]),
        (
            ("我们", b"\xe5\x96", b"\x9c", "。", "「", "GP", "U", "是"),
            ["我们", "喜。", "「GPU", "是"],
        ),
        (("ท", "ี่", "นี่"), ["ที่", "นี่"]),
        ((" cut", b"\xe5\x96"), [" cut\N{REPLACEMENT CHARACTER}"]),
        ((" ...",), [" ..."]),
    ],
)
def test_words_keep_their_punctuation_and_whole_characters(pieces, expected):
    assert [word.text for word in words_of(tokens(*pieces), [])] == expected


def test_punctuation_takes_no_time():
    first, second = words_of(tokens(" Good", "bye", ".", ' "', "Hello"), [])
    assert (first.span, second.span) == ((0, 2 * SECOND), (4 * SECOND, 5 * SECOND))
    assert first.probability == pytest.approx(0.5)


def test_a_word_does_not_reach_far_into_a_pause():
    phrases = [Span(SECOND * 7 // 10, SECOND * 19 // 10)]
    first, second = words_of(tokens(" One", " two"), phrases)
    assert (first.span, second.span) == ((phrases[0].start, SECOND), (SECOND, 2 * SECOND))


def test_a_first_word_that_is_aligned_with_silence_joins_its_sentence():
    phrases = [Span(SECOND * 3 // 2, 2 * SECOND)]
    first, second = words_of(tokens(" A", " doctor"), phrases)
    assert phrases[0].start == first.span.start < first.span.end == second.span.start
