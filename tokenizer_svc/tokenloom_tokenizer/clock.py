"""The time as a chat template sees it: one that the request names, in UTC."""

from datetime import UTC, datetime, time


class Clock:
    def __init__(self, stamp: str):
        """`stamp` is in ISO 8601, and empty for now."""
        now = datetime.fromisoformat(stamp) if stamp else datetime.now(UTC)
        self._now = now.replace(tzinfo=None, microsecond=0)
        self._forms: set[str] = set()

    def strftime(self, form: str) -> str:
        self._forms.add(form)
        return _written(self._now, form)

    @property
    def stamp(self) -> str:
        """The least that makes a Clock give the same again. Empty if it was never read."""
        midnight = datetime.combine(self._now, time())
        if any(_written(self._now, form) != _written(midnight, form) for form in self._forms):
            return self._now.isoformat()
        return self._now.date().isoformat() if self._forms else ""


def _written(moment: datetime, form: str) -> str:
    # The C library counts %s from the process's own time zone.
    seconds = str(int(moment.replace(tzinfo=UTC).timestamp()))
    return moment.strftime("%%".join(part.replace("%s", seconds) for part in form.split("%%")))
