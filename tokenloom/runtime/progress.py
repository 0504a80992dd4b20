"""How slow start-up work tells whoever is watching."""

from typing import Protocol


class Progress(Protocol):
    def __call__(self, task: str, done: int, total: int) -> None:
        """A task ends when `done` reaches `total`."""


def no_progress(task: str, done: int, total: int) -> None:
    pass
