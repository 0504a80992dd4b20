"""/v1/audio: its parameters, and the shapes of a transcript."""

import asyncio
import contextlib
import json
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aiohttp import web

from tokenloom.client import subtitles
from tokenloom.client.cues import RANGES, CueLimits
from tokenloom.client.transcripts import UnreliableRanges, read_transcription
from tokenloom.runtime.errors import quoted
from tokenloom.v1 import transcription_pb2 as pb
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.http.errors import HttpError, bad_value, in_terms_of, unsupported
from tokenloom_gateway.http.json_writing import to_json
from tokenloom_gateway.http.parameters import Parameters
from tokenloom_gateway.http.reply import Reply
from tokenloom_gateway.http.server import Routes
from tokenloom_gateway.http.uploads import Form, Uploads
from tokenloom_gateway.speech.transcriber import Transcriber
from tokenloom_gateway.speech.transcript import Deltas

_PLAIN, _TIMED = ("json", "text"), ("verbose_json", *subtitles.FORMATS)
_NOT_TEXT = ("stream", "temperature", "num_beams", "no_speech_threshold", *RANGES)
_PARAMETER_OF = {name: name for name in ("model", "language", "prompt", *_NOT_TEXT)}
_FRAMES_A_SECOND = 100
_LONGEST_NUMBER = 64


@dataclass(frozen=True)
class _Settings:
    config: pb.TranscriptionConfig
    kind: str
    stream: bool
    limits: CueLimits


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
        with in_terms_of(_PARAMETER_OF):
            async with self._uploads.received(request, caller) as form:
                settings = _read_settings(form)
                config, kind = settings.config, settings.kind
                config.translate = translate
                if settings.stream:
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
            text = await asyncio.to_thread(_as_text, whole, settings)
            await reply.whole(text.encode(), f"{content_type}; charset=utf-8")


def _read_settings(form: Form) -> _Settings:
    """A form has only text, and an empty field is the same as none."""
    fields: dict[str, Any] = {name: value for name, value in form.fields.items() if value != ""}
    for name in fields.keys() & _NOT_TEXT:
        with contextlib.suppress(ValueError):
            if len(text := str(fields[name])) <= _LONGEST_NUMBER:
                fields[name] = json.loads(text.lower())
    with Parameters(fields) as body:
        kind = body.choice("response_format", *_PLAIN, *_TIMED, default="json")
        config = pb.TranscriptionConfig(
            model=body.get("model", str) or "",
            language=_language(body),
            prompt=_prompt(body),
            timestamps=kind in _TIMED,
            word_timestamps=_wants_words(body, kind) or kind in subtitles.FORMATS,
            temperature=body.get("temperature", float) or 0,
            num_beams=body.count("num_beams"),
            no_speech_threshold=body.get("no_speech_threshold", float),
        )
        body.only("chunking_strategy", "auto")
        if (stream := bool(body.get("stream", bool))) and kind in _TIMED:
            raise bad_value("stream", f"gives only text; it cannot go with response_format {kind}")
        return _Settings(config, kind, stream, _cue_limits(body, kind))


def _wants_words(body: Parameters, kind: str) -> bool:
    name = "timestamp_granularities"
    wanted = set(_listed(body, name))
    if unknown := wanted - {"word", "segment"}:
        raise unsupported(name, f" as {quoted(min(unknown))}; use word, segment or both")
    if "word" in wanted and kind != "verbose_json":
        raise bad_value(name, f"has word, which needs response_format verbose_json, not {kind}")
    return "word" in wanted


def _cue_limits(body: Parameters, kind: str) -> CueLimits:
    limits = CueLimits()
    for name in filter(body.__contains__, RANGES):
        if kind not in subtitles.FORMATS:
            raise bad_value(name, f"needs response_format srt or vtt, not {kind}")
        try:
            limits = replace(limits, **{name: body.need(name, type(getattr(limits, name)))})
        except ValueError as error:
            raise HttpError(400, str(error), name, "invalid_value") from None
    return limits


def _listed(body: Parameters, name: str) -> list[str]:
    values = body.any(name) if name in body else []
    return values if isinstance(values, list) else [values]


def _language(body: Parameters) -> str:
    named = {*_listed(body, "language"), *_listed(body, "languages")}
    if len(named) > 1:
        raise unsupported("languages", ", except with one language; name none to have it detected")
    return named.pop() if named else ""


def _prompt(body: Parameters) -> str:
    """Whisper takes keywords from the text that seems to come before the speech."""
    parts = ", ".join(_listed(body, "keywords")), body.get("prompt", str)
    return ". ".join(filter(None, parts))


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


def _as_text(whole: pb.TranscribeResponse, settings: _Settings) -> str:
    if settings.kind == "text":
        return whole.text + "\n"
    return "".join(subtitles.stream([read_transcription(whole)], settings.kind, settings.limits))
