"""What holds an output to a format."""

from typing import Protocol


class Constraint(Protocol):
    """Its answers depend only on the tokens that it is given, in whatever order it is asked.

    So beams share one, a recomputed row needs nothing from it, and a draft is undone by leaving it
    out of the next call. A call costs only as much as its tokens differ from the last call's.
    """

    @property
    def problem(self) -> str | None:
        """Set once the format has proved too complex, or a dead end. It then allows nothing."""

    def accepted(self, generated: list[int]) -> int:
        """How many of the leading tokens keep to the format. An end token never counts."""

    def mask(self, generated: list[int]) -> bytes:
        """The tokens that may come next, for `Edits.mask`. None may, after one not accepted.

        The end tokens are among them just when the text so far is a whole answer.
        """

    def fork(self) -> "Constraint":
        """One that gives the same answers, and can give up without this one doing so."""

    def expect(self, generated: list[int]) -> None:
        """A hint that this mask is wanted next, so that many rows' can be made side by side."""
