import numpy as np
import pytest

from tests.support.speech import RATE, SENTENCES, passage, say, silence
from tokenloom_gateway.speech import pauses


def hiss(length, level=100):
    return np.random.default_rng(0).normal(0, level, length).astype(np.int16)


@pytest.mark.parametrize("level", [0, 100])
def test_the_first_pause_follows_the_first_sentence_however_much_has_come(level):
    spoken = passage(3)
    spoken += hiss(len(spoken), level)
    found = [pauses.first_pause(spoken[:end]) for end in range(0, len(spoken), 777)]
    assert set(found) == {None, found[-1]}
    assert abs(found[-1] - len(say(SENTENCES[0]))) < RATE / 5


def test_a_long_utterance_ends_at_a_shorter_pause():
    assert 8 * RATE < pauses.first_pause(passage(5, pause=0.1)) < 12 * RATE


def test_a_window_is_cut_between_words():
    spoken = passage(10, pause=0)
    for end in range(10 * RATE, len(spoken), RATE):
        cut = pauses.quietest_point(spoken[:end])
        assert end - 5 * RATE < cut < end
        assert np.abs(spoken[cut - RATE // 20 : cut + RATE // 20]).max() < 100


def test_silence_hiss_hum_and_a_click_are_steady_but_a_faint_word_is_not():
    hum = (3000 * np.sin(np.arange(RATE) * 2 * np.pi * 60 / RATE)).astype(np.int16)
    click = np.concatenate([silence(1), hiss(200, 5000), silence(1)])
    assert all(map(pauses.is_steady, (silence(0), silence(3), hiss(5 * RATE), hum, click)))
    assert not pauses.is_steady(np.concatenate([silence(20), say("Yes.") // 300]))
    assert not pauses.is_steady(passage(7, pause=0))


def test_silence_before_speech_is_passed_over_but_for_a_lead_in():
    spoken = np.concatenate([silence(5), say("Yes.")])
    assert 4.5 * RATE < pauses.leading_silence(spoken) < 4.8 * RATE
    assert pauses.leading_silence(say("Yes.")) == 0
