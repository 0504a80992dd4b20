# ruff: noqa: RUF001
import dataclasses
import html
import io
import itertools
import random
import unicodedata

import av
import pytest

from tests.support import scripted_speech
from tokenloom import Segment, Transcription, Word, to_subtitles
from tokenloom.client.subtitles import CueLimits, cues

JFK = (
    "And so my fellow Americans, ask not what your country can do for you, "
    "ask what you can do for your country."
)


def spoken(text, start=0, seconds_a_word=0.3, language="en"):
    words = scripted_speech.segment(text, start, seconds_a_word)["words"]
    return of_words([Word(**word) for word in words], language)


def of_words(words, language="en"):
    text = "".join(word.text for word in words)
    return Segment(words[0].start, words[-1].end, text, [], 0, 0, language, words)


def unspaced(text, start=0, seconds_a_word=0.1):
    """Bars part the words."""
    times = itertools.pairwise(itertools.count(start, seconds_a_word))
    return of_words([Word(*next(times), word, 1) for word in text.split("|")])


def delta(*segments, position=0, duration=10_000):
    return Transcription("", list(segments), "en", duration, position)


def cut(*segments, **limits):
    return list(cues([delta(*segments)], CueLimits(**limits)))


def texts(*segments, **limits):
    return [" / ".join(cue.lines) for cue in cut(*segments, **limits)]


def times(*segments, **limits):
    return [(cue.start, cue.end) for cue in cut(*segments, **limits)]


def test_a_long_sentence_is_cut_at_its_commas():
    assert texts(spoken(JFK)) == [
        "And so my fellow Americans, / ask not what your country can do for you,",
        "ask what you can do for your country.",
    ]


def test_sentences_get_cues_of_their_own_unless_they_would_only_flash():
    text = "The meeting will begin on Monday morning. Please call me back before seven."
    assert texts(spoken(text)) == [
        "The meeting will begin on Monday morning.",
        "Please call me back before seven.",
    ]
    assert texts(spoken("Yes."), spoken("I think that it is so.", 0.4)) == [
        "Yes. I think that it is so."
    ]


def test_an_abbreviation_ends_no_sentence():
    text = "Late that evening we all met Dr. Smith of the U.S. Navy at the harbour."
    assert texts(spoken(text)) == [
        "Late that evening we all met Dr. Smith / of the U.S. Navy at the harbour."
    ]


def test_lines_are_balanced_and_no_word_is_left_alone():
    assert texts(spoken("word " * 9)) == ["word word word word / word word word word word"]
    assert [len(text.replace("/", "").split()) for text in texts(spoken("word " * 17))] == [8, 9]


def test_a_sentence_is_cut_at_its_pause_rather_than_where_a_segment_ends():
    first, second = spoken("word " * 3), spoken("word " * 9, 0.9)
    assert texts(first, second, spoken("more " * 6, 4.2)) == [
        "word word word word word word / word word word word word word",
        "more more more more more more",
    ]


def test_no_cue_spans_a_long_pause_or_a_change_of_language():
    words = [Word(0, 0.3, " and", 1), Word(1.8, 2.1, " then", 1)]
    assert texts(of_words(words)) == ["and", "then"]
    assert texts(spoken("and"), spoken("then", 1.7)) == ["and then"]
    assert texts(spoken("and"), spoken("dann", 0.3, language="de")) == ["and", "dann"]


def test_slow_speech_is_cut_by_time():
    assert times(spoken("word " * 8, seconds_a_word=1)) == [(0, 4000), (4000, 8000)]
    assert times(spoken("Ooooh", seconds_a_word=20)) == [(0, 7000)]


def test_a_cue_stays_to_be_read_until_the_next_one_or_the_end_of_the_audio():
    assert times(spoken("Yes.", 5)) == [(5000, 6000)]
    hasty = spoken("word " * 8, seconds_a_word=0.1)
    assert times(hasty) == [(0, 39 * 60)]
    assert times(hasty, spoken("Ja.", 1.2, language="de")) == [(0, 1200), (1200, 2200)]
    assert [cue.end for cue in cues([delta(hasty, duration=1.5)], CueLimits())] == [1500]


def test_words_without_length_still_get_cues_one_after_another():
    assert times(spoken("word " * 32, 3, seconds_a_word=0)) == [(3000, 4185), (4185, 8925)]


def test_a_segment_without_words_or_with_edited_text_is_spread_by_characters():
    text = "The first part is this one here. The second is a good deal longer than the first one is"
    bare = Segment(10, 17, text, [], 0, 0)
    between = 10_000 + round(7000 * 26 / 69)
    assert times(bare) == [(10_000, between), (between, 17_000)]
    assert cut(dataclasses.replace(bare, words=spoken("other words").words)) == cut(bare)


def test_only_a_word_longer_than_a_line_is_split():
    assert texts(spoken("Donaudampfschifffahrt"), max_line_width=12) == ["Donaudampf / schifffahrt"]
    known = unspaced(" it| is| well|-known")
    assert texts(known, max_line_width=10) == ["it is / well-known"]


def test_wide_characters_count_double_and_break_between_words():
    text = "今天|天气|非常|好，|我们|一起|去|公园|散步|然后|回家|吃饭|吧。"
    assert texts(unspaced(text)) == ["今天天气非常好， / 我们一起去公园散步然后回家吃饭吧。"]
    assert texts(unspaced("图书馆|图书馆|图书馆"), max_line_width=12) == ["图书馆 / 图书馆图书馆"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("あいうえ|。」|かきく", "あいうえ。」 / かきく"),
        ("あいう|「|えおかき", "あいう / 「えおかき"),
        (" Vraiment| pas| ?| Non", "Vraiment / pas ? Non"),
        (" dit| «| bonjour| »", "dit / « bonjour »"),
        ("ก|ก|ก|ก|ก|ก|เ|ก|้|า|ก|ก|ก|ก|ก", "กกกกกก / เก้ากกกกก"),
        (" 안녕 반갑습니다", "안녕 / 반갑습니다"),
    ],
)
def test_punctuation_and_marks_stay_with_what_they_belong_to(words, expected):
    assert texts(unspaced(words), max_line_width=12) == [expected]


def test_a_cue_comes_as_soon_as_nothing_can_change_it():
    shown, seen = [], []

    def deltas():
        for each in (
            delta(spoken("This is a whole sentence."), position=1.6),
            delta(spoken("Yes.", 2), position=2.5),
            delta(position=3),
            delta(spoken("and this one trails off", 4), position=6),
            delta(position=7),
        ):
            yield each
            seen.append(len(shown))

    for cue in cues(deltas(), CueLimits()):
        shown.append(cue)
    assert seen == [1, 1, 2, 2, 3]


def test_what_was_said_stays_text_and_escapes_take_no_room():
    said = delta(Segment(3599.9996, 3601, " a <b> & {\\an8}\n\n1 --> 2", [], 0, 0))
    assert to_subtitles(said, "vtt", max_line_width=22) == (
        "WEBVTT\n\n01:00:00.000 --> 01:00:01.320\na &lt;b&gt; &amp; {\\an8} 1 --&gt; 2\n\n"
    )
    assert to_subtitles(said, max_line_width=22).replace("\N{WORD JOINER}", "|") == (
        "1\n01:00:00,000 --> 01:00:01,320\na <|b> & {|\\an8} 1 --|> 2\n\n"
    )
    broken = to_subtitles(delta(spoken("abcdefg < b>cdefghi")), max_line_width=10)
    assert broken.endswith("abcdefg <\N{WORD JOINER}\nb>cdefghi\n\n")


@pytest.mark.parametrize("kind", ["srt", "vtt"])
def test_ffmpeg_reads_the_same_cues(kind):
    said = delta(spoken(JFK), spoken("1984", 20), spoken("Is <i>a</i> --> b & c?", 3700))
    with av.open(io.BytesIO(to_subtitles(said, kind).encode())) as file:
        packets = [packet for packet in file.demux() if packet.size]
        read = [(each.pts, each.pts + each.duration, bytes(each).decode()) for each in packets]
    plain = [(*time, html.unescape(text).replace("\N{WORD JOINER}", "")) for *time, text in read]
    assert plain == [(cue.start, cue.end, "\n".join(cue.lines)) for cue in cut(*said.segments)]


def test_no_speech_gives_a_file_without_cues():
    silent = delta(Segment(0, 1, " ", [], 0, 0))
    assert (to_subtitles(silent), to_subtitles(silent, "vtt")) == ("", "WEBVTT\n\n")


@pytest.mark.parametrize(
    "settings",
    [
        {"format": "ass"},
        {"max_line_width": 9},
        {"max_line_width": "42"},
        {"max_line_count": 1.5},
        {"max_cue_seconds": float("nan")},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=f"^{min(settings)} is .*; it must be"):
        to_subtitles(delta(), **settings)


VOCABULARY = {
    "en": [" a", " the", " river,", " morning.", " Dr.", " why?", " (so)", " &", " " + "long" * 13],
    "fr": [" e\u0301te\u0301", " oui !", " « non »", " l'eau", " peut-être", " fin."],
    "ja": ["東京", "です。", "は", "「はい」", "コーヒー", "、"],
    "th": ["น้ำ", "ที่", "เก้า", " สวัสดี", "ครับ"],
}


def random_speech(rng):
    """Segments, and each word with its language and the count of long pauses before it."""
    segments, said, now, pauses, language = [], [], 0, 0, "en"
    for _ in range(rng.randint(1, 12)):
        language = rng.choice([language] * 8 + list(VOCABULARY))
        words = []
        for _ in range(rng.choice([1, 3, 10, 40])):
            pause = rng.choice([0] * 20 + [0.2, 0.7, 1.5, 9])
            pauses += pause >= 1.5
            text = rng.choice(VOCABULARY[language])
            if text == "、" and (pause or not words or words[-1].text[-1] in "、。」"):
                text = "の"
            start, now = now + pause, round(now + pause + rng.choice([0, 0.1, 0.3, 0.3, 1.2]), 2)
            words.append(Word(start, now, text, 1))
            said.append((text, language, pauses))
        segments.append(of_words(words, language))
    return segments, said


def columns(line):
    wide = sum(unicodedata.east_asian_width(char) in ("W", "F") for char in line)
    return len(line) + wide - sum(unicodedata.category(char) == "Mn" for char in line)


@pytest.mark.parametrize("seed", range(8))
def test_any_speech_gives_cues_within_the_limits_however_it_arrives(seed):
    rng = random.Random(seed)
    for _ in range(40):
        segments, said = random_speech(rng)
        limits = CueLimits(rng.choice([10, 20, 42]), rng.randint(1, 3), rng.choice([1, 3.5, 7]))
        shown = list(cues([delta(*segments)], limits))

        characters = [(char, *rest) for text, *rest in said for char in text if char != " "]
        for cue in shown:
            assert 0 < cue.end - cue.start <= limits.max_cue_seconds * 1000
            assert 1 <= len(cue.lines) <= limits.max_line_count
            for line in cue.lines:
                assert 0 < columns(line) <= limits.max_line_width
                assert line[0] not in " ,.?!)»。、」ーำา"
                assert line[-1] not in " («「เ"
                assert unicodedata.category(line[0]) != "Mn"
            text = "".join(cue.lines).replace(" ", "")
            own, characters = characters[: len(text)], characters[len(text) :]
            assert text == "".join(char for char, _, _ in own)
            assert len({(language, pauses) for _, language, pauses in own}) == 1
        assert not characters
        for cue, following in itertools.pairwise(shown):
            assert cue.end <= following.start
            assert cue.end - cue.start >= 1000 or cue.end == following.start

        deltas, starts = [], [each.start for each in segments[1:]] + [segments[-1].end + 9]
        for each, following in zip(segments, starts, strict=True):
            deltas.append(delta(each, position=each.end))
            deltas.append(delta(position=rng.choice([following, rng.uniform(each.end, following)])))
        assert list(cues(deltas, limits)) == shown
