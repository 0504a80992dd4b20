"""Text as people save it: UTF-8 or UTF-16, with or without a byte-order mark, any line ending."""

import codecs
from typing import BinaryIO

from tokenloom.runtime.errors import FatalError

MAX_INPUT_BYTES = 256 << 20
_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(stream: BinaryIO, name: str) -> str:
    """The stream's text, with every line ending as a newline."""
    data = stream.read(MAX_INPUT_BYTES + 1)
    if len(data) > MAX_INPUT_BYTES:
        raise FatalError(f"{name} is larger than the limit of {MAX_INPUT_BYTES >> 20} MiB")
    encoding = next((each for mark, each in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FatalError(
            f"{name} is not {encoding.upper()} text: line {line} has the byte "
            f"0x{data[error.start]:02x}; save it as UTF-8"
        ) from error
    if not text.removeprefix("\ufeff"):
        raise FatalError(f"{name} is empty")
    if "\0" in text:
        raise FatalError(
            f"{name} has NUL bytes, so it is binary or UTF-16 without a byte-order mark; "
            "save it as UTF-8"
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def check_argument(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FatalError(f"an argument is not valid UTF-8 at character {error.start}") from error
    return text
