"""From a caller's schema or regex to llguidance's grammar. Only the checker process imports it."""

import json
import math
from collections import Counter
from typing import Any

from llguidance import LLMatcher, regex_to_lark

from tokenloom.runtime.errors import first_line, quoted
from tokenloom.runtime.grammars import GrammarError
from tokenloom_gateway.structured import keywords, productions


def regex_grammar(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise GrammarError("it ends with a lone backslash")
    return LLMatcher.grammar_from_lark(f"start: /{regex_to_lark(regex, use_ascii='dw')}/")


def schema_grammar(text: str) -> str:
    try:
        return productions.grammar(keywords.read(parsed(text)))
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None


def parsed(text: str) -> Any:
    try:
        schema = json.loads(
            text.removeprefix("\N{BYTE ORDER MARK}"),
            object_pairs_hook=_without_repeats,
            parse_float=_finite,
            parse_constant=_finite,
        )
        json.dumps(schema, ensure_ascii=False).encode()  # Finds half of a surrogate pair.
    except ValueError as error:
        raise GrammarError(f"it is not valid JSON: {first_line(error)}") from None
    return schema


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise GrammarError(f"an object in it has the key {quoted(key)} twice")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{quoted(text)} is not a finite number")
    return number
