"""Refusals that carry the field at fault, so that each front can name it in its own terms."""

from collections.abc import Mapping
from string import Formatter

import grpc

from tokenloom.runtime.errors import RequestError


class _Names(dict[str, str]):
    def __missing__(self, field: str) -> str:
        return field


class FieldError(RequestError):
    def __init__(self, field: str, template: str, *values: object):
        """In `template`, {field} is the field at fault, {NAME} another field and {} a value."""
        self.field, self._template, self._values = field, template, values
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, self.in_terms_of({})[1])

    def in_terms_of(self, names: Mapping[str, str]) -> tuple[str, str]:
        """The field, less any index, and the message. `names` has the fields that are renamed."""
        field, bracket, rest = self.field.partition("[")
        name = names.get(field, field)
        every = _Names(names, field=name + bracket + rest)
        return name, Formatter().vformat(self._template, self._values, every)


class ContextLengthError(FieldError):
    """The prompt and its answer do not fit the model's context."""


def bad_field(field: str, problem: str) -> FieldError:
    return FieldError(field, "{field} {}", problem)
