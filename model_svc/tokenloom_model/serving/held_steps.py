"""Joins steps for a gateway that is behind, so that it pays for each row and not each token."""

from tokenloom.v1.worker_pb2 import RowUpdate, Step


class HeldSteps:
    def __init__(self) -> None:
        self._step = Step()
        self._latest: dict[tuple[int, int], RowUpdate] = {}  # By attempt and output.

    def __bool__(self) -> bool:
        return bool(self._step.updates)

    def add(self, step: Step) -> None:
        for update in step.updates:
            key = update.attempt, update.output.index
            if (before := self._latest.get(key)) and _continues(before, update):
                before.output.MergeFrom(update.output)
            else:
                self._step.updates.append(update)
                self._latest[key] = self._step.updates[-1]

    def take(self) -> Step:
        taken, self._step, self._latest = self._step, Step(), {}
        return taken


def _continues(before: RowUpdate, update: RowUpdate) -> bool:
    """An attempt's last update stays apart, since it must follow those of all its outputs."""
    return (
        before.HasField("output")
        and update.HasField("output")
        and update.position == before.position + len(before.output.token_ids)
        and not update.last
    )
