"""A setting's value, from its cell in a table."""

import re
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from tokenloom.cli.batch.json_rows import read_value
from tokenloom.cli.batch.rows import BadRowError
from tokenloom.runtime.errors import quoted
from tokenloom.v1.generation_pb2 import GenerateRequest

_TEXTS = ("regex", "json_schema", "context", "cache_salt", "prefill", "stop")
_FRACTIONS = {
    field.name
    for field in GenerateRequest.DESCRIPTOR.fields
    if field.type == FieldDescriptor.TYPE_FLOAT
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?")
# Tables export a column of integers that has gaps as 8.0. But 8.000 may be eight thousand.
_WHOLE = re.compile(r"([+-]?\d{1,20})([.,]00?)?")


def read_cell(name: str, cell: str) -> Any:
    """None if it is empty."""
    if name in _TEXTS and not (name == "stop" and cell.startswith('["')):
        return cell or None
    word = cell.strip().lower()
    if word in ("", "true", "false"):
        return {"true": True, "false": False}.get(word)
    if whole := _WHOLE.fullmatch(word):
        return int(whole[1])
    if name in _FRACTIONS and _NUMBER.fullmatch(word):
        return float(word.replace(",", "."))
    if word.startswith(("[", "{")):
        try:
            return read_value(cell)
        except BadRowError as error:
            raise BadRowError(str(error).replace("the line", f"the cell of {name}")) from None
    wanted = "a number" if name in _FRACTIONS else "a whole number in digits, true, false or JSON"
    raise BadRowError(
        f"{name} is {quoted(cell)}, which is not {wanted}; correct it, or give --ignore {name} if "
        "the column is not a setting"
    )
