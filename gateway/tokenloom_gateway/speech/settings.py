"""Checks a transcription's settings, and makes the decoder's prompt of them."""

import math
import re
from collections.abc import Sequence

from tokenloom.runtime.errors import invalid, quoted
from tokenloom.v1.tokenizer_pb2 import EncodeItem, SpeechControls
from tokenloom.v1.transcription_pb2 import TranscriptionConfig
from tokenloom_gateway.admission import limits, validation
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.errors import bad_field
from tokenloom_gateway.dispatch.tokenizers import ModelTokenizer
from tokenloom_gateway.speech import silero
from tokenloom_gateway.speech.audio.ffmpeg import check_pcm

_NO_SPEECH_THRESHOLD = 0.6
_LATEST_START = 1e9
_TIMESTAMP_MARK = re.compile(r"(?<=<\|)(?=\d)")
_LONGEST_TOKEN = 64  # In characters.


def check_config(config: TranscriptionConfig) -> None:
    """Every check that needs no model."""
    validation.check_known_fields(config)
    limits.check_text("prompt", config.prompt)
    if config.HasField("pcm"):
        validation.check_known_fields(config.pcm)
        check_pcm(config.pcm)
    if config.voice_state and not silero.is_state(config.voice_state):
        raise invalid("voice_state is not one that an answer gave")
    for field, value, least, most in (
        ("num_beams", config.num_beams if config.HasField("num_beams") else 1, 1, limits.MAX_BEAMS),
        ("no_speech_threshold", no_speech_threshold(config), 0, 1),
        ("temperature", config.temperature, 0, 1),
        ("start", config.start, 0, _LATEST_START),
    ):
        if not (math.isfinite(value) and least <= value <= most):
            raise bad_field(field, f"is {value:.10g}; it must be from {least} to {most:.10g}")


def no_speech_threshold(config: TranscriptionConfig) -> float:
    given = config.HasField("no_speech_threshold")
    return config.no_speech_threshold if given else _NO_SPEECH_THRESHOLD


def language_codes(config: TranscriptionConfig, controls: SpeechControls) -> tuple[str, str]:
    """The language and the previous one. The first is empty if it is to be detected."""
    known = sorted(controls.languages) or ["en"]

    def code_of(field: str, name: str) -> str:
        code = name.strip().lower().replace("_", "-").partition("-")[0]  # The model has no regions.
        if name and code not in known:
            raise bad_field(field, f"is {quoted(name)}; the model knows: {' '.join(known)}")
        return code

    code = code_of("language", config.language)
    if config.translate and "translate" not in controls.tasks:
        raise invalid("translate is set, but the model knows only English")
    previous = code_of("previous_language", config.previous_language)
    return code if controls.languages else "en", previous


async def preamble(
    text: str, tokenizer: ModelTokenizer, controls: SpeechControls, caller: Caller
) -> list[int]:
    """The caller's prompt as tokens. Of a long one, the end fills half of the context."""
    if not text.strip():
        return []
    most = tokenizer.context_length // 2 - 1
    # Timestamps are added tokens, but not special ones, so their spellings must be kept apart.
    pieces = _TIMESTAMP_MARK.split(f" {text.strip()}"[-most * _LONGEST_TOKEN :])
    items = [EncodeItem(text=each, literal_special_tokens=True, continues=True) for each in pieces]
    rows = await tokenizer.encoder.encode_all(items, caller)
    ids = [token for row in rows for token in row.ids.tolist()]
    return [controls.previous, *ids[-most:]]


def decoder_prompt(
    controls: SpeechControls,
    before: Sequence[int],
    language: str,
    translate: bool,
    timestamps: bool,
) -> list[int]:
    prompt = [*before, controls.start]
    if controls.languages:  # Without a language, any holds the place of the one detected.
        prompt.append(controls.languages[language or min(controls.languages)])
        prompt.append(controls.tasks["translate" if translate else "transcribe"])
    return prompt if timestamps else [*prompt, controls.no_timestamps]
