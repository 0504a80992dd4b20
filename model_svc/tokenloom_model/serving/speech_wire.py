"""The part of the wire format that only windows of speech have."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tokenloom.runtime.control_tokens import SpeechTokens
from tokenloom.runtime.errors import invalid
from tokenloom.v1 import worker_pb2
from tokenloom_model.cache.clip import CLIP_SAMPLES
from tokenloom_model.decoding.rules import Rules
from tokenloom_model.decoding.speech import Listening, SpeechRow, opening
from tokenloom_model.decoding.speech_rules import SpeechRules
from tokenloom_model.scheduling.rows import Heard, Prompt, Row


def read_speech_row(
    message: worker_pb2.Row,
    prompt: Prompt,
    rules: Rules,
    speech: SpeechTokens | None,
    decode: Callable[[Rules, Prompt], Row],
) -> Row:
    if speech is None:
        raise invalid("the model generates text and cannot transcribe audio")
    if not message.HasField("audio"):
        raise invalid("the model transcribes audio and cannot continue or score text")
    audio, samples = message.audio, message.audio.samples
    if len(samples) % 2 or len(samples) > 2 * CLIP_SAMPLES:
        raise invalid(f"{len(samples)} bytes are not a window of at most 30 s of 16-bit samples")
    if message.score_from or not message.max_new_tokens:
        raise invalid("a window of speech can only be transcribed, not scored")
    listening = Listening(audio.detect_language, audio.survey_languages, audio.align)
    _check_prompt(prompt.tokens, speech, listening)
    rules = SpeechRules(**vars(replace(rules, alternatives=rules.alternatives or 0)), speech=speech)
    return SpeechRow(prompt, samples, speech, listening, partial(decode, rules))


def _check_prompt(tokens: list[int], speech: SpeechTokens, listening: Listening) -> None:
    start = len(opening(tokens, speech))
    if not start:
        raise invalid("the prompt for a window of speech has no start token")
    if speech.languages and set(speech.languages.values()).isdisjoint(tokens[start : start + 1]):
        raise invalid("the prompt for a window of speech has no language after its start token")
    if (listening.detect_language or listening.survey_languages) and not speech.languages:
        raise invalid("the model knows only English, so it cannot detect a language")


def write_heard(heard: Heard, message: worker_pb2.SpeechReport) -> None:
    message.SetInParent()
    if heard.language_token is not None:
        message.language_token = heard.language_token
    message.language_probability = heard.language_probability
    message.no_speech_probability = heard.no_speech_probability
    for start, end, languages in heard.stretches:
        message.stretches.add(start=start, end=end, languages=languages)
