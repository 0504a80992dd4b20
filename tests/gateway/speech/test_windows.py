"""Where files and live audio are cut, on made-up probabilities."""

import numpy as np
import pytest

from tokenloom_gateway.speech import activity, live, windows
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import RATE
from tokenloom_gateway.speech.silero import FRAME
from tokenloom_gateway.speech.windows import MARGIN, WINDOW


def talk(*seconds):
    """A pause, speech, a pause and so on."""
    frames = [round(each * RATE / FRAME) for each in seconds]
    return np.repeat(np.resize([0.02, 0.97], len(frames)), frames)


def first(probabilities, skips=True, ended=True):
    return windows.first(probabilities, len(probabilities) * FRAME, skips, ended)


def finished(probabilities, ended=False):
    return live.finished(probabilities, len(probabilities) * FRAME, True, ended)


def layout(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0.05, 0.2, 0.5, 1, 1.9, 2.2, 4, 9, 35, 130], 30) * rng.uniform(1, 1.1, 30)
    probabilities = talk(*lengths)
    return (probabilities + rng.normal(0, 0.08, len(probabilities))).clip(0, 1)


def test_a_click_or_a_doubt_is_no_phrase_and_a_breath_ends_none():
    assert activity.phrases(talk(1, 0.064, 1)) == activity.phrases(np.full(99, 0.45)) == []
    assert len(activity.phrases(talk(1, 2, 0.2, 2, 0.5, 2))) == 2


def test_a_clip_with_ordinary_pauses_is_heard_unchanged():
    window = first(probabilities := talk(1.9, 5, 1.9, 19, 1.9))
    assert window.pieces == [Span(0, len(probabilities) * FRAME)]


def test_long_pauses_are_skipped_and_times_are_put_back():
    window = first(talk(9.6, 3.2, 64, 3.2, 9.6))
    assert window.length == 2 * (3.2 * RATE + 2 * MARGIN)
    joint = window.length // 2
    assert window.place(Span(MARGIN, joint)) == (9.6 * RATE, 12.8 * RATE + MARGIN)
    assert window.place(Span(joint, joint + MARGIN)) == (76.8 * RATE - MARGIN, 76.8 * RATE)
    assert window.place(Span(joint, joint)).length == 0
    assert window.place_word(Span(joint - 5, joint + 9)) == window.place(Span(joint, joint + 9))


def test_without_skipping_all_is_heard():
    assert first(talk(20), skips=False).length == 20 * RATE
    assert first(talk(20)).pieces == []


@pytest.mark.parametrize(
    ("seconds", "cut"),
    [
        ((0, 20, 0.3, 7, 0.3, 9), 27.45),
        ((0, 24, 0.9, 4, 0.1, 9), 24.45),
        ((0, 23, 8, 5, 0.6, 9), 23.5),
    ],
    ids=["the later of equals", "the longer", "a skipped one"],
)
def test_a_full_window_ends_in_a_good_pause(seconds, cut):
    assert first(talk(*seconds)).end / RATE == pytest.approx(cut, abs=0.1)


def test_with_no_pause_it_ends_where_speech_is_least_sure():
    probabilities = talk(0, 40)
    probabilities[[100, 800]] = 0.4, 0.6
    assert first(probabilities).end == finished(probabilities).end == 800 * FRAME


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("is_live", [False, True])
def test_every_frame_of_speech_is_heard_once(seed, is_live):
    probabilities = layout(seed)
    heard, start = np.zeros(len(probabilities), int), 0
    while start < len(probabilities):
        rest = probabilities[start : start + 4000]
        ended = start + len(rest) == len(probabilities)
        window = finished(rest, ended) if is_live else first(rest, ended=ended)
        window = window or first(probabilities[start:])
        assert window.end > 0
        assert window.length == len(window.probabilities) * FRAME <= WINDOW
        for piece in window.pieces:
            assert piece.end <= window.end
            heard[start + piece.start // FRAME : start + piece.end // FRAME] += 1
        start += window.end // FRAME
    assert heard.max() == 1
    for phrase in activity.phrases(probabilities):
        frames = slice(phrase.start // FRAME, phrase.end // FRAME)
        assert heard[frames][probabilities[frames] > 0.6].all()


@pytest.mark.parametrize(
    ("seconds", "cut"),
    [((0, 3, 0.4, 1, 0.7), 4.7), ((1, 7, 0.3, 1), 8.13), ((0, 13, 0.16, 1), 13.06), ((9,), 2.56)],
)
def test_the_longer_a_speaker_goes_on_the_shorter_the_pause_that_ends_a_phrase(seconds, cut):
    assert finished(talk(*seconds)).end / RATE == pytest.approx(cut, abs=0.05)


@pytest.mark.parametrize("seed", range(20))
def test_later_audio_never_moves_a_live_cut(seed):
    probabilities = layout(seed)[:1100]
    found = (finished(probabilities[:count]) for count in range(0, 1100, 7))
    assert len({(window.end, *window.pieces) for window in found if window}) == 1
