"""Text as people save it: with a byte-order mark, in UTF-8 or as --encoding says; any line end."""

import codecs
import io
from collections.abc import Iterator
from typing import BinaryIO

from tokenloom.runtime.errors import FatalError

MAX_INPUT_BYTES = 256 << 20
MAX_LINE_CHARACTERS = 8 << 20
_PIECE_BYTES = 1 << 18
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NAME_IT = "name its encoding, as in --encoding {}, or save it as UTF-8"


def decode(stream: BinaryIO, name: str, encoding: str | None) -> str:
    """The stream's text, with every line ending as a newline.

    `encoding` is the value of --encoding, or None for UTF-8 where that flag does not apply.
    """
    data = stream.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise FatalError(f"{name} is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    return "".join(_pieces(io.BytesIO(data), name, encoding))


def read_lines(stream: BinaryIO, name: str, encoding: str) -> Iterator[str]:
    """The lines of a stream of any length, without their endings."""
    number, unfinished = 1, ""
    for piece in _pieces(stream, name, encoding):
        lines = (unfinished + piece).split("\n")
        if len(lines[0]) > MAX_LINE_CHARACTERS:
            raise FatalError(
                f"line {number} of {name} is longer than the limit of "
                f"{MAX_LINE_CHARACTERS:,} characters"
            )
        unfinished = lines.pop()
        number += len(lines)
        yield from lines
    if unfinished:
        yield unfinished


def _pieces(stream: BinaryIO, name: str, given: str | None) -> Iterator[str]:
    data = stream.read(_PIECE_BYTES)
    marked = next((each for mark, each in _MARKS if data.startswith(mark)), None)
    encoding = marked or given or "utf-8"
    advice = _NAME_IT if given and not marked else "save it as UTF-8"
    data = data.removeprefix(codecs.BOM_UTF8)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, empty = 1, True
    while True:
        try:
            text = decoder.decode(data, final=not data)
            text.encode()  # Some codecs let half a character through.
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise FatalError(
                f"{name} is not {encoding.upper()} text: line {line} has the byte "
                f"0x{error.object[error.start]:02x}; {advice.format('cp1252')}"
            ) from error
        except UnicodeError as error:
            raise FatalError(
                f"{name} is not {encoding.upper()} text: {error}; {advice.format('utf-16-le')}"
            ) from error
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise FatalError(
                f"{name} has NUL bytes, the first on line {line}, so it may be binary or UTF-16 "
                f"without a byte-order mark; {advice.format('utf-16-le')}"
            )
        line, empty = line + text.count("\n"), empty and not text
        yield text
        if not data:
            break
        data = stream.read(_PIECE_BYTES)
    if empty:
        raise FatalError(f"{name} is empty")


def check_argument(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FatalError(f"an argument is not valid UTF-8 at character {error.start}") from error
    return text
