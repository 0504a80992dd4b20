"""An engine that runs in its caller's process gets a process of its own here."""

import multiprocessing
import os
import pkgutil
import site
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

ENVIRONMENT = Path(__file__).parents[2] / ".tools" / "bench"
PACKAGES = ENVIRONMENT / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"

_engine: Any = None


def _build(name: str, *arguments: Any) -> None:
    global _engine
    site.addsitedir(str(PACKAGES))
    _engine = pkgutil.resolve_name(name)(*arguments)


def _timed(method: str, job: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = getattr(_engine, method)(job)
    return time.perf_counter() - start, result


class Peer(ProcessPoolExecutor):
    """The class is given as `module:name`, since only that process has the peers' packages."""

    def __init__(self, name: str, *arguments: Any):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.submit(_build, name, *arguments).result()

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(self.submit(os.getpid).result())]

    def timed(self, method: str, job: Any) -> tuple[float, Any]:
        """Timed inside the peer's process, so that passing the job costs it nothing."""
        return self.submit(_timed, method, job).result()
