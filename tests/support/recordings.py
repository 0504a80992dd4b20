"""Seeded recordings of sentences, pauses and noises, for the tests and the benchmark."""

import random
from dataclasses import dataclass

import numpy as np

from tests.support.speech import RATE, say, silence, words

_WHO = (
    *("My brother", "The doctor", "Our teacher", "The young woman", "A police officer"),
    *("His grandmother", "The manager", "Her little sister", "The old farmer", "The president"),
    *("Your daughter", "The bus driver", "A university student", "My best friend"),
)
_WHAT = (
    *("opened the window", "bought some apples", "told us a story", "was playing football"),
    *("forgot the umbrella", "painted a beautiful picture", "wanted a cup of coffee"),
    *("was listening to music", "repaired the computer", "found an important letter"),
    *("answered every question", "was reading the newspaper", "lost a lot of money"),
)
_WHERE = (
    *("in the garden", "after school", "on Monday morning", "near the river", "last summer"),
    *("before the meeting", "behind the village", "at the hospital", "during the holidays"),
    *("yesterday afternoon", "in the middle of the night", "outside the station"),
)
_VOICES = ("en-us", "en-us+f3", "en-gb-x-rp")
_PAUSES = (0, 0, 0, 0.2, 0.5, 1, 1.5, 3, 5, 9)  # Besides the 0.7 s that ends a spoken sentence.


def hiss(seconds, level, seed=0):
    return np.random.default_rng(seed).normal(0, level, round(seconds * RATE))


def _pulses(sound, on, every):
    return sound * (np.arange(len(sound)) / RATE % every < on)


def _tone(seconds, hertz, level):
    return level * np.sin(np.arange(round(seconds * RATE)) * (2 * np.pi * hertz / RATE))


NOISES = {
    "ticks": lambda seconds: _pulses(hiss(seconds, 5000), 0.02, 0.25),
    "beeps": lambda seconds: _pulses(_tone(seconds, 425, 10_000), 0.4, 2),
    "hiss": lambda seconds: hiss(seconds, 1000),
    "hum": lambda seconds: _tone(seconds, 50, 3000) + _tone(seconds, 150, 1000),
    "silence": silence,
}


def samples_of(*sounds):
    return np.concatenate(sounds).round().clip(-32768, 32767).astype(np.int16)


@dataclass(frozen=True)
class Sentence:
    text: str
    start: float
    end: float


def recording(seed, seconds):
    """Returns its samples and its sentences. Voices, levels, pauses and their noises all vary."""
    rng = random.Random(seed)
    sounds, sentences, length = [], [], 0
    while length < seconds * RATE:
        pause = rng.choice(_PAUSES)
        sounds.append(NOISES[rng.choice(list(NOISES)) if pause > 1 else "silence"](pause))
        text = f"{rng.choice(_WHO)} {rng.choice(_WHAT)} {rng.choice(_WHERE)}."
        spoken = say(text, rng.choice(_VOICES), rng.choice((140, 150, 160)))
        start = length + len(sounds[-1])
        sounds.append(spoken * 10 ** (rng.uniform(-20, -2) / 20))
        end = start + np.flatnonzero(np.abs(spoken) > 300)[-1]
        sentences.append(Sentence(text, start / RATE, end / RATE))
        length = start + len(spoken)
    whole = np.concatenate(sounds)
    return samples_of(whole + hiss(length / RATE, rng.choice((3, 10, 30)), seed)), sentences


def word_errors(heard, spoken):
    """The edit distance between two texts, in words."""
    heard, spoken = words(heard), words(spoken)
    row = list(range(len(heard) + 1))
    for count, word in enumerate(spoken, 1):
        above, row = row, [count]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]
