"""A bound that callers share, and that none of them can use up for the rest."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator

from tokenloom.runtime.errors import overloaded

_TIMES_THE_REST = 7  # A caller may hold this many times what it leaves: alone, 7/8 of it all.
Take = Callable[[int], None]


class Allowance:
    def __init__(self, limit: int, what: str):
        """`what` is counted, such as "open calls"."""
        self.limit = limit
        self.used = 0
        self._what = what
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def claim(self, caller: str, amount: int = 0) -> Iterator[Take]:
        """Gives a function that takes more, or with a negative amount gives some back.

        Either raises RequestError. A caller's only claim may take all that is free, so whatever
        is refused can succeed later.
        """
        claimed = 0

        def take(more: int) -> None:
            nonlocal claimed
            with self._lock:
                own, free = self._held[caller], self.limit - self.used - more
                fair = own == claimed or own + more <= _TIMES_THE_REST * free
                if more > 0 and not (fair and free >= 0):
                    raise overloaded(
                        f"this gateway has {self.used} {self._what}, {own} of them this "
                        f"caller's; the limit is {self.limit}, and some is kept for other callers"
                    )
                claimed += more
                self.used += more
                self._held[caller] += more
                if not self._held[caller]:
                    del self._held[caller]

        take(amount)
        try:
            yield take
        finally:
            take(-claimed)
