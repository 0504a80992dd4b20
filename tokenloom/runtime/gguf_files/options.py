"""Reads an architecture's keys of a GGUF file, and refuses those that were passed over."""

from typing import TypeVar

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.gguf_files.header import Array, Header

T = TypeVar("T")

_HARMLESS = ("rope.scaling.finetuned", "tensor_data_layout", "rope.dimension_sections")
# Options that are not implemented, with the value at which each does nothing.
_NEUTRAL = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.scale": 0,
    "attention.sliding_window": 0,
    "attn_logit_softcapping": 0,
    "expert_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_used_count": 0,
    "final_logit_softcapping": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
}


class Options:
    """The keys that start with the architecture's name, and which of them have been read."""

    def __init__(self, header: Header, architecture: str):
        self._header = header
        self._prefix = f"{architecture}."
        self._read = set(_HARMLESS)

    def _key(self, name: str) -> str:
        self._read.add(name)
        return self._prefix + name

    def refusal(self, name: str, why: str) -> FatalError:
        return self._header.refusal(self._key(name), why)

    def get(self, name: str, default: T) -> T:
        return self._header.get(self._key(name), default)

    def size(self, name: str, default: int = 0, most: int = 2**31 - 1) -> int:
        """A positive integer, required if there is no default."""
        if not 0 < (value := self.get(name, default)) <= most:
            raise self.refusal(name, f"but must be an integer from 1 to {most}")
        return value

    def number(self, name: str, default: float = 0.0, above: float = 0) -> float:
        if not (value := self.get(name, default)) > above:
            raise self.refusal(name, f"but must be a number above {above}")
        return value

    def is_list(self, name: str) -> bool:
        return isinstance(self._header.values.get(self._key(name)), Array)

    def sizes(self, name: str, layers: int, default: int = 0) -> list[int]:
        """One for each layer."""
        if not self.is_list(name):
            return [self.size(name, default)] * layers
        sizes = self._header.numbers(self._key(name), layers)
        if not all(type(size) is int and size > 0 for size in sizes):
            raise self.refusal(name, "but must be positive integers")
        return sizes

    def flags(self, name: str, layers: int, period: int) -> list[bool]:
        """One for each layer. Given as a period, the last of each so many layers is false."""
        if self.is_list(name):
            return list(map(bool, self._header.numbers(self._key(name), layers)))
        period = self.size(name, period)
        return [(n + 1) % period != 0 for n in range(layers)]

    def require(self, name: str, value: int, why: str) -> None:
        if self.get(name, value) != value:
            raise self.refusal(name, f"but only {value}, {why}, is implemented")

    def refuse_unread(self) -> None:
        for key, value in self._header.values.items():
            name = key.removeprefix(self._prefix)
            if name != key and name not in self._read and value != _NEUTRAL.get(name):
                raise self._header.refusal(key, "which is not implemented")
