"""Finds what a $ref leads to within its own document. Nothing is ever fetched."""

from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

_LONGEST_POINTER = 256  # It is only for messages, and each schema has its own copy.
_DATA = {"const", "enum", "default", "example", "examples"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}


class Located(NamedTuple):
    value: Any
    pointer: str
    base: str  # The URI against which a $ref here is resolved.


class Document:
    def __init__(self, root: Any, draft: int):
        self._draft = draft
        self._ids: dict[str, Located] = {}
        self.root = self._rebased(Located(root, "#", ""))
        self._ids[self.root.base] = self.root
        queue = [self.root]
        while queue:
            queue += self._indexed(queue.pop())

    def child(self, parent: Located, key: str | int) -> Located:
        step = str(key).replace("~", "~0").replace("/", "~1")
        pointer = f"{parent.pointer}/{step}"[:_LONGEST_POINTER]
        return self._rebased(Located(parent.value[key], pointer, parent.base))

    def target(self, reference: str, origin: Located) -> Located:
        """Raises LookupError with the cause."""
        address, fragment = urldefrag(_joined(origin.base, reference))
        if address not in self._ids:
            raise LookupError("is in another document; nothing is fetched, so put it in $defs")
        try:
            if fragment and not fragment.startswith(("/", "%2F")):
                return self._ids[f"{address}#{fragment}"]
            found = self._ids[address]
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                found = self.child(found, int(key) if isinstance(found.value, list) else key)
        except (LookupError, TypeError, ValueError):
            raise LookupError("leads to no schema") from None
        return found

    def _id(self, value: Any) -> str:
        if not isinstance(value, dict) or (self._draft <= 7 and "$ref" in value and self._ids):
            return ""  # Drafts up to 7 ignore a $ref's siblings. The root's id is harmless.
        found = value.get("id" if self._draft <= 4 else "$id")
        return found if isinstance(found, str) else ""

    def _rebased(self, located: Located) -> Located:
        if address := self._id(located.value).partition("#")[0]:
            return located._replace(base=_joined(located.base, address))
        return located

    def _indexed(self, located: Located) -> Iterator[Located]:
        """Records its $id and anchors, and yields the children that may be schemas."""
        if isinstance(value := located.value, list):
            yield from (self.child(located, index) for index in range(len(value)))
        if not isinstance(value, dict):
            return
        address, _, fragment = self._id(value).partition("#")
        if address:
            self._ids.setdefault(located.base, located)
        for anchor in (fragment, value.get("$anchor"), value.get("$dynamicAnchor")):
            if anchor and isinstance(anchor, str):
                self._ids.setdefault(f"{located.base}#{anchor}", located)
        for keyword, inner in value.items():
            if keyword in _BY_NAME and isinstance(inner, dict):
                named = self.child(located, keyword)
                yield from (self.child(named, name) for name in inner)
            elif keyword not in _DATA and isinstance(inner, dict | list):
                yield self.child(located, keyword)


def _joined(base: str, reference: str) -> str:
    if reference.startswith("#"):  # urljoin would drop a base such as a URN.
        return base + reference
    try:
        return urljoin(base, reference)
    except ValueError:
        return reference
