"""JSON Lines: an object a line, with a prompt and perhaps an id and settings."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from tokenloom.cli.batch import openai_requests
from tokenloom.cli.batch.rows import PROMPT_NAMES, BadRowError, Layout, Row, plain_name
from tokenloom.cli.batch.setting_names import SettingNames
from tokenloom.runtime.errors import quoted

_LIST_FIELDS = ("messages", "token_ids")
PROMPT_FIELDS = (*PROMPT_NAMES, *_LIST_FIELDS)
_MOST_DEPTH = 32


def json_rows(
    lines: Iterable[tuple[int, str]], layout: Layout, names: SettingNames
) -> Iterator[Row]:
    unwrap = openai_requests.unwrap_embedding if names.embeds else openai_requests.unwrap
    for number, line in lines:
        if line.strip():
            row_id = None
            try:
                fields = read_fields(line)
                is_request = layout.rules > 1 and _is_request(fields, layout.column)
                id_name = "custom_id" if is_request and "custom_id" in fields else "id"
                row_id = _row_id(fields.pop(plain_name(layout.id_column or id_name), None))
                if is_request:
                    fields = unwrap(fields, layout.ignored)
                    prompt = _take_prompt(fields, "input" if names.embeds else None)
                    settings = names.of_request(fields)
                else:
                    prompt = _take_prompt(fields, layout.column)
                    settings = names.of_row(fields, among_data=bool(layout.column))
                yield Row(number, prompt, row_id, settings)
            except BadRowError as problem:
                yield Row(number, id=row_id, problem=str(problem))


def looks_like_row(line: str) -> bool:
    try:
        fields = read_fields(line) if line.lstrip().startswith("{") else {}
    except BadRowError:
        return False
    return bool(fields.keys() & PROMPT_FIELDS) or _is_request(fields, None)


def _is_request(fields: dict[str, Any], column: str | None) -> bool:
    """Whether this is a line of OpenAI's batch format, whose prompt is in its body."""
    has_prompt = fields.keys() & ([plain_name(column)] if column else PROMPT_FIELDS)
    return not has_prompt and isinstance(fields.get("body"), dict)


def read_value(line: str) -> Any:
    try:
        value = json.loads(line, object_pairs_hook=_once_each, parse_constant=_no_constant)
        _check_depth(value, _MOST_DEPTH)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise BadRowError(f"the line is not JSON: {error.msg} at column {error.colno}") from None
    except UnicodeError:
        raise BadRowError("the line has a \\u escape for half a character") from None
    except (ValueError, RecursionError):
        raise BadRowError("the line has too long a number or too deep a value") from None
    return value


def read_fields(line: str) -> dict[str, Any]:
    """Without those that are null, which is how tables export an empty cell."""
    if isinstance(value := read_value(line), str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise BadRowError('the line must be an object such as {"prompt": "..."}, or a string')
    return _once_each([(plain_name(k), v) for k, v in value.items() if v is not None])


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise BadRowError(f"the field {quoted(name)} is given twice")
        # Tables export a column of integers that has gaps as 8.0, and so on.
        whole = isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
        fields[name] = int(value) if whole else value
    return fields


def _no_constant(name: str) -> None:
    raise BadRowError(f"the line has {name}, which is not JSON; write null to leave a field out")


def _check_depth(value: object, left: int) -> None:
    if isinstance(value, dict | list):
        if not left:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, left - 1)


def _row_id(value: object) -> str | int | None:
    if value is None or isinstance(value, str) or type(value) is int:
        return value
    raise BadRowError("the id must be text or a whole number")


def _take_prompt(fields: dict[str, Any], column: str | None) -> Any:
    names = [name for name in ([plain_name(column)] if column else PROMPT_FIELDS) if name in fields]
    if not names:
        found = quoted(", ".join(fields))
        raise BadRowError(
            f"the row has no {column or 'prompt'!r} field, only {found}; choose one with --column"
        )
    if len(names) > 1:
        raise BadRowError(f"the row has both {names[0]} and {names[1]}; choose with --column")
    prompt = fields.pop(names[0])
    kinds = {type(item) for item in prompt} if isinstance(prompt, list) else None
    if isinstance(prompt, str) and names[0] in _LIST_FIELDS:
        raise BadRowError(f"{names[0]} must be a list, not text; put text in prompt")
    if isinstance(prompt, str) or kinds in ({int}, {dict}):
        return prompt
    raise BadRowError(f"{names[0]} must be text, a list of token ids or a list of chat messages")
