"""What is heard again, with a scripted model. Each second of a clip is one word, or a pause."""

from types import SimpleNamespace

import numpy as np
import pytest

from tokenloom.v1.tokenizer_pb2 import SpeechControls
from tokenloom.v1.transcription_pb2 import TranscriptionConfig
from tokenloom_gateway.speech.activity import Span
from tokenloom_gateway.speech.audio.samples import RATE
from tokenloom_gateway.speech.refinement import Refiner
from tokenloom_gateway.speech.runner import STEP, ClipOptions, Hypothesis
from tokenloom_gateway.speech.silero import FRAME
from tokenloom_gateway.speech.windows import Clip

END, TIMESTAMP = 1000, 1001
SENTENCES = "abc def ghi jkl mno"  # Capitals are German.


def spell(token):
    return f" {chr(token)}{token * 7919}".encode()


class Model:
    """Writes a segment for each phrase, after `fault` has had its way with them."""

    controls = SpeechControls(end=END, first_timestamp=TIMESTAMP)
    vocabulary = SimpleNamespace(bytes_of=spell)

    def __init__(self, fault=lambda phrases, ask: phrases, logprob=lambda ask: -0.2):
        self.fault, self.logprob, self.asks, self.aligns = fault, logprob, [], True

    async def hear(self, samples, ask, watch=None):
        self.asks.append(ask)
        phrases = [[]]  # Of words and the samples at which they end.
        for end in np.flatnonzero(np.diff(samples, append=-1)):
            phrases[-1] += [(int(samples[end]), end + 1)] if samples[end] != 32 else []
            phrases += [[]] if samples[end] == 32 else []
        phrases = self.fault([phrase for phrase in phrases if phrase], ask)
        timed = []
        for phrase in phrases:
            start = max(phrase[0][1] - RATE, timed[-1][1] if timed else 0)
            timed += [(TIMESTAMP + start // STEP, start), *phrase]
            timed.append((TIMESTAMP + phrase[-1][1] // STEP, phrase[-1][1]))
        spans = [Span(at, at + 4 * RATE) for at in range(0, len(samples) - 3 * RATE, 2 * RATE)]
        text = b"".join(spell(token) for token, _ in timed if token < END)
        return Hypothesis(
            ask.language or self.language(samples),
            0.9,
            {span: {self.language(samples[slice(*span)]): 0.9} for span in spans},
            0.01,
            ask.temperature,
            [token for token, _ in timed],
            [self.logprob(ask)] * (len(timed) + 1),
            [*(end // STEP for _, end in timed), len(samples) // STEP] if self.aligns else [],
            text,
            cut_short=len(timed) > 90,
        )

    def language(self, samples):
        return "de" if np.mean(samples[samples != 32] < ord("a")) > 0.5 else "en"


async def read(model, script, previous="", language="", timestamps=True, missed=b"", **config):
    samples = np.repeat(np.frombuffer(script.encode(), np.uint8), RATE).astype(np.int16)
    skips = config.get("no_speech_threshold") != 1
    clip = Clip(samples, np.where(np.isin(samples[::FRAME], list(b" " + missed)), 0.0, 1.0), skips)

    async def so_far():
        return previous

    ask = ClipOptions(language, timestamps, config.get("temperature", 0), thorough=True)
    return await Refiner(model, TranscriptionConfig(**config), ask).read(clip, so_far)


def written(segments):
    return " ".join("".join(word[0] for word in each.text.split()) for each in segments)


def loop(phrases):
    return [[(ord("z"), phrases[-1][-1][1])] * 100]


async def test_a_good_reading_is_heard_once():
    assert written(await read(model := Model(), SENTENCES)) == SENTENCES
    assert len(model.asks) == 1


@pytest.mark.parametrize(
    "fault",
    [
        lambda phrases: phrases[:2],
        lambda phrases: phrases[-2:],
        lambda phrases: phrases[::2],
        lambda phrases: phrases if len(phrases) < 3 else [],
        lambda phrases: phrases if len(phrases) < 5 else [[*phrases[0], *phrases[2], *phrases[4]]],
    ],
    ids=["stops early", "starts late", "skips", "writes nothing", "skips inside a segment"],
)
async def test_speech_that_the_model_passed_over_is_heard_again(fault):
    segments = await read(Model(lambda phrases, ask: fault(phrases)), SENTENCES)
    assert written(segments) == SENTENCES
    assert [each.span.start / RATE for each in segments] == pytest.approx(range(0, 20, 4), abs=0.1)


async def test_without_timestamps_the_parts_become_one_segment():
    segments = await read(Model(lambda phrases, ask: phrases[:2]), SENTENCES, timestamps=False)
    assert written(segments) == SENTENCES.replace(" ", "")


async def test_a_model_that_never_writes_costs_a_bounded_number_of_rows():
    assert await read(model := Model(lambda phrases, ask: []), " ".join("abcdefghijklmno")) == []
    assert 1 < len(model.asks) <= 13


async def test_hesitations_that_hold_no_words_are_not_each_heard_again():
    def fluent(phrases, ask):
        worded = [phrase for phrase in phrases if phrase[0][0] != ord("u")]
        return [[(word, end - RATE // 4), *rest] for (word, end), *rest in worded]

    segments = await read(model := Model(fluent), "abc u def u ghi u jkl", language="en")
    assert written(segments) == "abc def ghi jkl"
    assert len(model.asks) == 2


async def test_text_that_the_speech_has_no_room_for_is_dropped():
    def thanks(phrases, ask):
        return [*phrases, [(ord(each), 4 * RATE) for each in "xyz"]]

    assert written(await read(Model(thanks), "abc ")) == "abc"
    assert written(await read(Model(thanks), "abc ", no_speech_threshold=1)) == "abc xyz"


async def test_it_is_dropped_beside_a_hole_too():
    def fault(phrases, ask):
        thanks = [(ord(each), 12 * RATE) for each in "xyz"]
        return [phrases[0], phrases[2], thanks] if len(phrases) == 3 else phrases

    assert written(await read(Model(fault), "abc def ghi ")) == "abc def ghi"


async def test_a_hole_is_heard_from_the_pause_before_it_and_no_time_runs_back():
    def stops(phrases, ask):
        """Inside a phrase."""
        return [phrases[0], phrases[1][:2]] if len(phrases) == 3 else phrases

    segments = await read(Model(stops), "abc def ghi")
    assert written(segments) == "abc def ghi"
    times = [time for each in segments for word in each.words for time in word.span]
    assert times == sorted(times)


async def test_with_nothing_skipped_speech_that_was_not_detected_is_kept():
    script, options = "xyz" + " abc" * 7, {"missed": b"abc", "no_speech_threshold": 1}
    assert written(await read(Model(), script, **options)) == script
    early = Model(lambda phrases, ask: phrases[:3])
    assert (
        written(await read(early, SENTENCES, missed=b"jklmno", no_speech_threshold=1)) == SENTENCES
    )


async def test_a_loop_among_real_sentences_is_a_loop():
    def stutter(phrases, ask):
        return [*phrases, [(ord("z"), 29 * RATE)] * 18] if len(phrases) > 1 else phrases

    script = "abcdefghijklmn opqrstuvwxy{|}"
    assert written(await read(model := Model(stutter), script)) == script
    assert len(model.asks) == 3


async def test_a_loop_falls_back_to_the_first_temperature_that_passes():
    model = Model(lambda phrases, ask: loop(phrases) if ask.temperature < 0.5 else phrases)
    segments = await read(model, SENTENCES)
    assert written(segments) == SENTENCES
    assert [ask.temperature for ask in model.asks] == [0, 0.2, 0.4, 0.6]
    assert {(each.heard.temperature, each.heard.unreliable) for each in segments} == {(0.6, False)}


async def test_a_loop_at_every_temperature_is_tried_in_halves_and_else_marked():
    model = Model(lambda phrases, ask: loop(phrases) if len(phrases) > 3 else phrases)
    assert written(await read(model, SENTENCES)) == SENTENCES
    (segment,) = await read(Model(lambda phrases, ask: loop(phrases)), "abc")
    assert segment.heard.unreliable


async def test_unlikely_text_is_marked_and_the_first_try_is_kept():
    model = Model(logprob=lambda ask: -1.1 - abs(ask.temperature - 0.8))
    (segment,) = await read(model, "abc", temperature=0.5)
    assert [ask.temperature for ask in model.asks] == [0.5, 0.6, 0.8, 1]
    assert (segment.heard.temperature, segment.heard.unreliable) == (0.5, True)


async def test_speech_that_really_repeats_is_neither_sampled_nor_marked():
    segments = await read(model := Model(), script := " ".join(["abc"] * 7))
    assert written(segments) == script
    assert len(model.asks) > 1
    assert not any(each.heard.temperature or each.heard.unreliable for each in segments)


@pytest.mark.parametrize(
    ("script", "previous", "expected"),
    [
        ("abc def ghi JKL MNO", "", "en en en de de"),
        ("ABC DEF ghi jkl mno", "en", "de de en en en"),
        ("abc def GHI JKL mno pqr", "", "en en de de en en"),
        ("abc def G hij klm", "", "en en en en en"),
        ("ABCD", "en", "de"),
        ("A", "en", "en"),
        ("A", "", "de"),
    ],
)
async def test_a_clear_change_of_language_is_followed_and_a_short_phrase_is_not(
    script, previous, expected
):
    segments = await read(Model(), script, previous)
    assert written(segments) == script
    assert " ".join(each.heard.language for each in segments) == expected


async def test_a_part_that_was_passed_over_may_be_in_another_language():
    model = Model(lambda phrases, ask: phrases[:4])
    segments = await read(model, "abc def ghi jkl MN")
    assert [each.heard.language for each in segments] == [*["en"] * 4, "de"]


async def test_a_given_language_is_kept():
    segments = await read(Model(), "abc DEF GHI", language="fr")
    assert {each.heard.language for each in segments} == {"fr"}


async def test_without_token_times_segments_keep_their_timestamps():
    (model := Model()).aligns = False
    segments = await read(model, " abc def")
    assert [each.span for each in segments] == [(RATE, 4 * RATE), (5 * RATE, 8 * RATE)]
