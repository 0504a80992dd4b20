r"""Keeps a schema's strings clear of two faults in how llguidance escapes them for JSON.

With \u escapes off, it leaves out a character that needs one, so "a\x01" gives "a". And it adds the
quote and the backslash to any class that has all the control characters, as [^"] does.
"""

import re
from typing import Any

_UNWRITABLE = r"[\x00-\x07\x0b\x0e-\x1f\x7f]"  # Controls that have no escape of their own.
_NUMBERED = r"\\(?:[xuUpP]\{[^}]*\}|x\w{2}|u\w{4}|U\w{8}|[pP]\w|[av])"
# A "]" that comes first in a class is a member of it.
_PART = re.compile(
    rf"(?P<single>{_NUMBERED}|{_UNWRITABLE})|(?P<opens>\[\^?\]?)|\\.|.", re.ASCII | re.DOTALL
)


def holds_unwritable(value: Any) -> bool:
    """An object's names do not count, since llguidance writes those itself."""
    if isinstance(value, dict | list):
        return any(map(holds_unwritable, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and re.search(_UNWRITABLE, value) is not None


def writable_pattern(pattern: str) -> str:
    """Takes those characters out of each class, and makes a class of each that stands alone."""
    parts, depth = [], 0
    for part in _PART.finditer(pattern):
        text = part[0]
        if part["opens"]:
            text, depth = text if depth else f"[{text}", depth + 1
        elif depth and text == "]":
            depth -= 1
            text = text if depth else f"]--{_UNWRITABLE}]"
        elif part["single"] and not depth:
            text = f"[{text}--{_UNWRITABLE}]"
        parts.append(text)
    return "".join(parts)
