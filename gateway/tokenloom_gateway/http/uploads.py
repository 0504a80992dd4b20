"""Reads a form with one file. Settings may come after the file, so it waits in the spool."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from aiohttp import BodyPartReader, web

from tokenloom_gateway.admission import limits
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.admission.limits import Allowance
from tokenloom_gateway.http.errors import HttpError, bad_value, missing
from tokenloom_gateway.http.reply import in_time
from tokenloom_gateway.speech.audio.spool import CallThread, Spool, SpoolFile

_FILE = "file"
_CHUNK_BYTES = 1 << 18
_MAX_FIELDS = 64


@dataclass(frozen=True)
class Form:
    fields: dict[str, str | list[str]]  # A name that ends in [] gives a list.
    file: AsyncIterator[bytes]


class Uploads:
    def __init__(self, spool: Spool):
        self._spool = spool
        self._arriving = Allowance(limits.MAX_TRANSCRIPTIONS, "uploads")

    @contextlib.asynccontextmanager
    async def received(self, request: web.Request, caller: Caller) -> AsyncIterator[Form]:
        if request.content_type != "multipart/form-data":
            raise HttpError(400, "the body must be multipart/form-data, with the audio in file")
        with CallThread() as thread:
            # Counted apart from the copy that is decoded, so that each may be as large as a file.
            room = self._spool.room.claim(f"uploads of {caller.name}")
            file = SpoolFile(self._spool, thread.clean_up.enter_context(room), "the file")
            thread.clean_up.callback(file.close)
            try:
                with caller.holding(1), self._arriving.claim(caller.name, 1):
                    fields = await _read_parts(request, file, thread)
            except (ValueError, RuntimeError, AssertionError):  # aiohttp's words quote the body.
                raise HttpError(400, "the body is not a whole multipart form") from None
            yield Form(fields, _hand_over(file, thread))


async def _read_parts(
    request: web.Request, file: SpoolFile, thread: CallThread
) -> dict[str, str | list[str]]:
    values: dict[str, list[str]] = {}
    parts, count, size = await request.multipart(), 0, 0
    while part := await in_time(parts.next()):
        if not (isinstance(part, BodyPartReader) and part.name):
            raise HttpError(400, "a part of the form has no name")
        if (count := count + 1) > _MAX_FIELDS:
            raise HttpError(400, f"the form has {count} fields or more; the limit is {_MAX_FIELDS}")
        name, text = part.name[:200], bytearray()
        if name in values and not name.endswith("[]"):
            raise bad_value(name, "is given twice")
        while not part.at_eof():
            chunk = await in_time(part.read_chunk(_CHUNK_BYTES))
            if name == _FILE:
                await thread.run(file.append, bytes(chunk))
            else:
                if (size := size + len(chunk)) > (most := limits.MAX_TEXT_BYTES):
                    raise HttpError(
                        400, f"the form has {size} bytes of settings; the limit is {most}"
                    )
                text += chunk
        try:
            values.setdefault(name, []).append(text.decode())
        except UnicodeDecodeError:
            raise bad_value(name, "is not UTF-8 text") from None
    if not values.pop(_FILE, None):
        raise missing(_FILE)
    return {
        name.removesuffix("[]"): texts if name.endswith("[]") else texts[0]
        for name, texts in values.items()
    }


async def _hand_over(file: SpoolFile, thread: CallThread) -> AsyncIterator[bytes]:
    for start in range(0, file.size, _CHUNK_BYTES):
        yield await thread.run(file.read, start, _CHUNK_BYTES)
    await thread.run(file.close)  # Its room is needed for the decoded audio.
