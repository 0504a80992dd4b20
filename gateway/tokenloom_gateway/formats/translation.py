"""From a caller's schema or regex to llguidance's grammar. Only the checker process imports it."""

import json
import math
from collections import Counter
from copy import deepcopy
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher, regex_to_lark

from tokenloom.runtime.errors import first_line, quoted
from tokenloom.runtime.grammars import GrammarError
from tokenloom_gateway.formats import keywords
from tokenloom_gateway.formats.keywords import LARGEST_NUMBER, Schema
from tokenloom_gateway.formats.strings import writable_pattern

# These decide answers, so they cannot change.
_STYLE: Any = {
    # One line. Given free whitespace, a small model may spend all its tokens on it.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # No \u, by which an additional property could take the name of a declared one.
    "json_allowed_escapes": 'nrbtf\\"',
}


def regex_grammar(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise GrammarError("it ends with a lone backslash")
    return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(regex, use_ascii='dw')}/")


def schema_grammar(text: str) -> str:
    try:
        return LLMatcher.grammar_from_json_schema(json.dumps(_read(text)), overrides=_STYLE)
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None
    except ValueError as error:
        if "recursion limit" in str(error):
            raise GrammarError("it is nested too deeply") from None
        raise GrammarError(f"it is not valid JSON: {first_line(error)}") from None


def _read(text: str) -> dict[str, Any]:
    root: Schema = json.loads(
        text.removeprefix("\N{BYTE ORDER MARK}"),
        object_pairs_hook=_without_repeats,
        parse_float=_finite,
        parse_constant=_finite,
    )
    targets = dict(keywords.subschemas(root))
    schemas = {pointer: each for pointer, each in targets.items() if isinstance(each, dict)}
    draft = str(schemas.get("#", {}).get("$schema", ""))
    targets |= {f"#{each['$anchor']}": each for each in schemas.values() if "$anchor" in each}
    for pointer, schema in schemas.items():
        keywords.check_keywords(schema, pointer, draft)
        if "$ref" in schema:
            _check_reference(schema["$ref"], pointer, targets)
    for schema in schemas.values():
        _simplify(schema)
    # llguidance does not follow a $ref to see that choices exclude each other, and that is how
    # Pydantic writes a tagged union.
    originals = deepcopy(targets)
    for schema in schemas.values():
        for index, choice in enumerate(schema.get("oneOf", ())):
            if isinstance(choice, dict) and choice.keys() == {"$ref"}:
                schema["oneOf"][index] = originals[unquote(choice["$ref"])]
    return root if isinstance(root, dict) else {"allOf": [root]}


def _check_reference(reference: Any, pointer: str, targets: dict[str, Schema]) -> None:
    where = f"the $ref {quoted(str(reference))} at {quoted(pointer)}"
    if not (isinstance(reference, str) and reference.startswith("#")):
        raise GrammarError(f"{where} must start with '#'; nothing is fetched, so put it in $defs")
    if unquote(reference) not in targets:
        raise GrammarError(f"{where} leads to no schema")


def _simplify(schema: dict[str, Any]) -> None:
    """Without $schema, llguidance enforces every keyword, whichever draft brought it in."""
    for keyword, value in list(schema.items()):
        if keywords.is_note(keyword):
            del schema[keyword]
        elif keyword in keywords.BOUNDS and type(value) in (int, float):
            schema[keyword] = max(-LARGEST_NUMBER, min(value, LARGEST_NUMBER))
        elif keyword == "pattern" and isinstance(value, str):
            schema[keyword] = writable_pattern(value)
        elif keyword == "patternProperties":
            schema[keyword] = {writable_pattern(name): each for name, each in value.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise GrammarError(f"an object in it has the key {quoted(key)} twice")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{quoted(text)} is not a finite number")
    return number
