"""Speech made by espeak-ng, as samples and as files, for the tests and the benchmark."""

import functools
import io
import re
import subprocess

import av
import numpy as np

WHISPER_TINY = "openai/whisper-tiny"
WHISPER_BASE = "openai/whisper-base"
RATE = 16_000
SENTENCES = (
    "The weather is very nice today.",
    "Please call me back before seven in the evening.",
    "My brother works at a small hospital near the river.",
    "We are going to the market to buy some apples.",
    "She opened the window and looked at the garden.",
    "The train to London leaves in twenty minutes.",
    "Music has always been an important part of my life.",
    "The children were playing football after school.",
    "I would like a cup of coffee with milk and sugar.",
    "Our teacher told us a story about the ocean.",
    "There is a beautiful mountain behind the village.",
    "He forgot his umbrella at the office yesterday.",
    "The meeting will begin on Monday morning.",
    "They travelled around the world for two years.",
    "This computer is much faster than the old one.",
    "Thank you very much for listening to me.",
)
# Those that even whisper-tiny gets right.
CLEAR = tuple(SENTENCES[index] for index in (3, 4, 7, 10, 12, 14, 15, 9, 2))


def say(text, voice="en-us", words_per_minute=150):
    """Mono int16 samples at 16 kHz. Whisper takes them divided by 32768."""
    return _espeak(text, voice, words_per_minute)


@functools.cache
def _espeak(text, voice, words_per_minute):
    command = ["espeak-ng", "-v", voice, "-s", str(words_per_minute), "--stdout", text]
    spoken = subprocess.run(command, capture_output=True, check=True).stdout
    resampler = av.AudioResampler("s16", "mono", RATE)
    with av.open(io.BytesIO(spoken)) as container:
        frames = [*container.decode(audio=0), None]
        pieces = [piece.to_ndarray()[0] for frame in frames for piece in resampler.resample(frame)]
    samples = np.concatenate(pieces)
    samples.flags.writeable = False  # The cache hands it to every caller.
    return samples


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.int16)


def sentences(count, first=0):
    return [SENTENCES[(first + index) % len(SENTENCES)] for index in range(count)]


def passage(count, first=0, pause=0.4):
    """That many sentences, of about 3.6 s each. Up to 7 fit in one window of 30 s."""
    return recite(sentences(count, first), pause)


def recite(texts, pause=0.4):
    return np.concatenate([part for text in texts for part in (say(text), silence(pause))])


class _Pipe(io.BytesIO):
    def seekable(self):
        return False


def add_track(output, samples, codec, rate, layout):
    stream = output.add_stream(codec, rate=rate, layout=layout)
    frame = av.AudioFrame.from_ndarray(np.array(samples)[None], format="s16", layout="mono")
    frame.sample_rate, frame.pts = RATE, 0
    output.mux(stream.encode(frame) + stream.encode(None))


def encode(samples, container="wav", codec="pcm_s16le", rate=RATE, layout="mono", seekable=True):
    """The bytes of an audio file. The names are FFmpeg's."""
    file = io.BytesIO() if seekable else _Pipe()
    with av.open(file, "w", format=container) as output:
        add_track(output, samples, codec, rate, layout)
    return file.getvalue()


def words(text):
    spelled = text.lower().replace("7", "seven").replace("20", "twenty").replace("2", "two")
    return re.findall(r"\w+", spelled.replace("travelled", "traveled"))


def assert_says(text, spoken):
    """A small model may mishear one word in ten as another, but none may be missing or doubled."""
    heard, expected = words(text), words(" ".join(spoken))
    assert len(heard) == len(expected), text
    assert sum(a != b for a, b in zip(heard, expected, strict=True)) <= len(expected) / 10, text
