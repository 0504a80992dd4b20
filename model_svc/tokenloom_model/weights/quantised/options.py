"""Reads the kinds of option that several methods have."""

import re
from collections.abc import Callable, Collection
from typing import Any

from tokenloom_model.config import Config
from tokenloom_model.weights.quantised.module import Module
from tokenloom_model.weights.quantised.scheme import WHOLE, Scheme, SchemeOf


class Options(Config):
    def section(self, name: str) -> "Options":
        values: dict[str, Any] = self.get(name, {})
        return Options(values, f"{self.prefix}{name}.", file=self.file)

    def spelt(self, *names: str) -> str:
        """The first of an option's names that is set, or else its usual name."""
        return next((name for name in names if self.values.get(name) is not None), names[0])

    def one_of(self, name: str, choices: Collection[object], default: str | int) -> Any:
        value = self.get(name, default)
        value = value.lower() if isinstance(value, str) else value
        if value not in choices:
            supported = ", ".join(map(str, choices))
            raise self.refusal(name, f"which is not implemented; supported: {supported}")
        return value

    def refuse_if_set(self, *names: str) -> None:
        for name in names:
            if self.values.get(name):
                raise self.refusal(name, "which is not implemented")

    def group_size(self, name: str, default: int) -> int:
        if (size := self.get(name, default)) <= 0 and size != WHOLE:
            raise self.refusal(name, "but must be a positive integer or -1")
        return size

    def block_size(self, name: str) -> tuple[int, int]:
        """The outputs and the inputs that share a scale."""
        sizes = self.optional(name, list) or []
        if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise self.refusal(name, "but must be two positive integers")
        return sizes[0], sizes[1]

    def pattern(self, name: str, text: str) -> re.Pattern[str]:
        """`text` is a regular expression within the option `name`."""
        try:
            return re.compile(text)
        except re.error as error:
            raise self.refusal(name, f"in which {text!r} is not valid: {error}") from error

    def with_overrides(self, scheme: Callable[["Options"], Scheme]) -> SchemeOf:
        """GPTQModel's `dynamic` maps patterns to options. The first that matches a module wins."""
        default, dynamic = scheme(self), self.section("dynamic")
        overrides = []
        for text in dynamic.values:
            if not text.startswith("-:"):  # Such modules are stored as floats.
                own = dynamic.section(text)
                merged = Options({**self.values, **own.values}, own.prefix, file=self.file)
                overrides.append((self.pattern("dynamic", text.removeprefix("+:")), scheme(merged)))

        def scheme_of(module: Module) -> Scheme:
            matching = (s for pattern, s in overrides if any(map(pattern.match, module.spellings)))
            return next(matching, default)

        return scheme_of
