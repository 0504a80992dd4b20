import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom_gateway.audio.samples import RATE
from tokenloom_gateway.speech.segments import WINDOW, settle

FIRST = 1000
WORD = 7


def tokens(spelled):
    """A number is a timestamp in seconds, and a letter is a word."""
    return [WORD if part.isalpha() else FIRST + round(float(part) * 50) for part in spelled.split()]


@pytest.mark.parametrize(
    ("spelled", "seconds", "last", "times", "settled"),
    [
        ("a b", 4, True, [(0, 4)], 4),
        ("0 a 2 2.5 b 4", 10, True, [(0, 2), (2.5, 4)], 10),
        ("0 a 2 2.5 b 4", 30, False, [(0, 2), (2.5, 4)], 4),
        ("0 a 12 12 b", 30, False, [(0, 12)], 12),
        ("0 a 12 12", 20, True, [(0, 12)], 12),
        ("0 a 12 12 b", 12.1, True, [(0, 12), (12, 12.1)], 12.1),
        ("0 a b", 30, False, [(0, 30)], 30),
        ("0 a 0.2 0.2 b", 30, False, [(0, 0.2), (0.2, 30)], 30),
        ("0 a 9", 3, True, [(0, 3)], 3),
        ("0", 30, False, [], 30),
    ],
)
def test_the_next_window_starts_after_the_last_whole_segment(
    spelled, seconds, last, times, settled
):
    spans, count = settle(tokens(spelled), FIRST, round(seconds * RATE), last)
    assert [(span.start / RATE, span.end / RATE) for span in spans] == times
    assert count == round(settled * RATE)


@given(
    st.lists(st.just(WORD) | st.integers(FIRST, FIRST + 1500)),
    st.integers(1, WINDOW),
    st.booleans(),
)
def test_any_tokens_move_on_and_lose_no_word_that_is_not_heard_again(ids, length, last):
    spans, settled = settle(ids, FIRST, length, last)
    kept = [token for span in spans for token in span.tokens]
    times = [time for span in spans for time in (span.start, span.end)]
    assert kept == ids[: len(kept)]
    assert times == sorted(times)
    assert max(times, default=0) <= settled
    assert min(length, RATE) <= settled <= length
    assert settled < length or kept.count(WORD) == ids.count(WORD)
