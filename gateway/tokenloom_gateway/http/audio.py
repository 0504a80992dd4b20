"""/v1/audio: its parameters, and the shapes of a transcript."""

import asyncio
import contextlib
import json
import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import BeforeValidator, Field

from tokenloom.client import subtitles
from tokenloom.client.subtitles import RANGES, CueLimits
from tokenloom.client.transcripts import UnreliableRanges, read_transcription
from tokenloom.runtime.errors import quoted
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.http.errors import HttpError, bad_value, unsupported
from tokenloom_gateway.http.fields import Body, Count, Integer, only
from tokenloom_gateway.http.reply import Reply, to_json
from tokenloom_gateway.http.server import Routes
from tokenloom_gateway.http.uploads import Form, Uploads
from tokenloom_gateway.speech.transcriber import Transcriber
from tokenloom_gateway.speech.transcript import Deltas

_TIMED = ("verbose_json", *subtitles.FORMATS)
_NOT_TEXT = ("stream", "temperature", "num_beams", "no_speech_threshold", *RANGES)
_FRAMES_A_SECOND = 100
_LONGEST_NUMBER = 64


_Listed = Annotated[list[str], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]


class AudioForm(Body):
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    model: str = ""
    language: _Listed = Field([])
    languages: _Listed = Field([])
    prompt: str = ""
    keywords: _Listed = Field([])
    timestamp_granularities: _Listed = Field([])
    temperature: float = 0
    num_beams: Count | None = None
    no_speech_threshold: float | None = None
    chunking_strategy: Annotated[Any, only("auto")] = None
    stream: bool = False
    max_line_width: Integer | None = None
    max_line_count: Integer | None = None
    max_cue_seconds: float | None = None


class AudioRoutes:
    def __init__(self, transcriber: Transcriber, uploads: Uploads):
        self._transcriber = transcriber
        self._uploads = uploads
        self.table: Routes = {
            "/v1/audio/transcriptions": ("POST", partial(self._transcribe, translate=False)),
            "/v1/audio/translations": ("POST", partial(self._transcribe, translate=True)),
        }

    async def _transcribe(
        self, request: web.Request, caller: Caller, reply: Reply, translate: bool
    ) -> None:
        async with self._uploads.received(request, caller) as form:
            body = _read_form(form)
            config, kind, limits = _config(body, translate), body.response_format, _cue_limits(body)
            if body.stream:
                await _stream(self._transcriber.stream(config, form.file, caller), reply)
                return
            whole = await self._transcriber.answer(config, form.file, caller)
        if kind == "json":
            await reply.json({"text": whole.text, "usage": _usage(whole)} | _unreliable(whole))
        elif kind == "verbose_json":
            await reply.json(_verbose(whole, config))
        else:
            content_type = "text/vtt" if kind == "vtt" else "text/plain"
            # Cutting hours of speech into cues takes seconds.
            text = await asyncio.to_thread(_as_text, whole, kind, limits)
            await reply.whole(text.encode(), f"{content_type}; charset=utf-8")


def _read_form(form: Form) -> AudioForm:
    """A form has only text, and an empty field is the same as none."""
    fields: dict[str, Any] = {name: value for name, value in form.fields.items() if value != ""}
    for name in fields.keys() & _NOT_TEXT:
        with contextlib.suppress(ValueError):
            if len(text := str(fields[name])) <= _LONGEST_NUMBER:
                fields[name] = json.loads(text.lower())
    return AudioForm.read(fields)


def _config(body: AudioForm, translate: bool) -> pb.TranscriptionConfig:
    kind, name = body.response_format, "timestamp_granularities"
    if len(languages := {*body.language, *body.languages}) > 1:
        raise unsupported("languages", ", except with one language; name none to have it detected")
    if unknown := set(body.timestamp_granularities) - {"word", "segment"}:
        raise unsupported(name, f" as {quoted(min(unknown))}; use word, segment or both")
    if (words := "word" in body.timestamp_granularities) and kind != "verbose_json":
        raise bad_value(name, f"has word, which needs response_format verbose_json, not {kind}")
    if body.stream and kind in _TIMED:
        raise bad_value("stream", f"gives only text; it cannot go with response_format {kind}")
    return pb.TranscriptionConfig(
        model=body.model,
        language=min(languages, default=""),
        translate=translate,
        # Whisper takes keywords from the text that seems to come before the speech.
        prompt=". ".join(filter(None, (", ".join(body.keywords), body.prompt))),
        timestamps=kind in _TIMED,
        word_timestamps=words or kind in subtitles.FORMATS,
        temperature=body.temperature,
        num_beams=body.num_beams,
        no_speech_threshold=body.no_speech_threshold,
    )


def _cue_limits(body: AudioForm) -> CueLimits:
    limits, kind = CueLimits(), body.response_format
    for name in filter(body.model_fields_set.__contains__, RANGES):
        if kind not in subtitles.FORMATS:
            raise bad_value(name, f"needs response_format srt or vtt, not {kind}")
        try:
            limits = replace(limits, **{name: getattr(body, name)})
        except ValueError as error:
            raise HttpError(400, str(error), name, "invalid_value") from None
    return limits


async def _stream(deltas: Deltas, reply: Reply) -> None:
    texts, heard = [], pb.TranscribeResponse()
    async with contextlib.aclosing(deltas):
        async for delta in deltas:
            heard.segments.extend(delta.segments)
            if delta.text:
                texts.append(delta.text)
                await reply.event(to_json({"type": "transcript.text.delta", "delta": delta.text}))
    done = {"type": "transcript.text.done", "text": "".join(texts)}
    await reply.event(to_json(done | _unreliable(heard)))
    await reply.event(b"[DONE]")


def _usage(whole: pb.TranscribeResponse) -> dict[str, Any]:
    return {"type": "duration", "seconds": math.ceil(whole.duration)}


def _unreliable(whole: pb.TranscribeResponse) -> dict[str, Any]:
    """A member that OpenAI's answers lack, so it is there only when it has something to say."""
    joiner = UnreliableRanges()
    ranges = joiner.add(read_transcription(whole)) + joiner.finish()
    return {"unreliable": [{"start": start, "end": end} for start, end in ranges]} if ranges else {}


def _verbose(whole: pb.TranscribeResponse, config: pb.TranscriptionConfig) -> dict[str, Any]:
    segments = [
        {
            "id": index,
            "seek": round(segment.start * _FRAMES_A_SECOND),
            "start": segment.start,
            "end": segment.end,
            "text": segment.text,
            "tokens": segment.token_ids[:],
            "temperature": segment.temperature,
            "avg_logprob": segment.avg_logprob,
            "compression_ratio": segment.compression_ratio,
            "no_speech_prob": segment.no_speech_prob,
            "language": segment.language,
            "unreliable": segment.unreliable,
        }
        for index, segment in enumerate(whole.segments)
    ]
    answer = {
        "task": "translate" if config.translate else "transcribe",
        "language": "english" if config.translate else whole.language,
        "duration": whole.duration,
        "text": whole.text,
        "segments": segments,
        "usage": _usage(whole),
    }
    if config.word_timestamps:
        answer["words"] = [
            {"word": word.text.strip(), "start": word.start, "end": word.end}
            for segment in whole.segments
            for word in segment.words
        ]
    return answer


def _as_text(whole: pb.TranscribeResponse, kind: str, limits: CueLimits) -> str:
    if kind == "text":
        return whole.text + "\n"
    return "".join(subtitles.stream([read_transcription(whole)], kind, limits))
