"""Prints each check as it ends. A failure stops nothing else, since time on a GPU is scarce."""

import contextlib
import gc
import sys
import threading
import time
import traceback
from collections.abc import Iterator

import torch

from tokenloom_model.backends.cuda.ops import CudaOps


class Report:
    def __init__(self, rehearsal: bool = False) -> None:
        self._rehearsal = rehearsal
        self._passed = 0
        self._failed: list[str] = []
        self._left_out: list[str] = []
        self._titles: list[str] = []

    def check(self, claim: str, holds: bool, detail: str = "") -> None:
        line = f"{' '.join(self._titles)}: {claim}{f' ({detail})' if detail else ''}"
        print("ok    " if holds else "FAILED", line, flush=True)
        if holds:
            self._passed += 1
        else:
            self._failed.append(line)

    def leave_out(self, what: str) -> None:
        self._left_out.append(what)

    def kernels(self, ops: CudaOps) -> None:
        """Takes a back end that has checked itself, and would have raised if it were wrong."""
        self.check("the kernels agree with the reference, and keep their bits", ops.exact)
        for line in ops.tiling.describe():
            print(f"kept   {line}")

    @contextlib.contextmanager
    def verdict(self, seconds: float) -> Iterator[None]:
        """Gives one when the checks inside end, or after so long if they have not."""

        def overdue() -> None:
            self.check(f"ends within {seconds:.0f} s", False)
            print("\nVerdict: it hangs or is too slow. Do not use this GPU yet.\n", flush=True)

        timer, start = threading.Timer(seconds, overdue), time.monotonic()
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
        outcome = (
            "do not use this GPU" if self._failed else "this GPU gives right and exact answers"
        )
        if self._rehearsal:
            outcome = f"the rehearsal {'failed' if self._failed else 'passed'}, on no GPU"
        print(f"\nVerdict after {time.monotonic() - start:.0f} s: {outcome}.\n", flush=True)

    def error_within(self, claim: str, error: float, peer_error: float) -> None:
        """`peer_error` is that of transformers at the same precision, against its float32."""
        limit = 2e-3 + 2 * peer_error
        self.check(claim, error <= limit, f"off by {error:.1e} at most; the limit is {limit:.1e}")

    @contextlib.contextmanager
    def section(self, title: str) -> Iterator[None]:
        self._titles.append(title)
        gc.collect()
        torch.cuda.empty_cache()
        try:
            yield
        except Exception as error:
            traceback.print_exc(file=sys.stdout)
            self.check("runs to its end", False, type(error).__name__)
        finally:
            self._titles.pop()

    def finish(self) -> int:
        print(f"\n{self._passed} checks passed and {len(self._failed)} failed")
        for line in dict.fromkeys(self._left_out):
            print("Left out:", line)
        for line in self._failed:
            print("FAILED", line)
        return int(bool(self._failed))
