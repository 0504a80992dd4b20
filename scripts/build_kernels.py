"""Compiles the CPU kernels once per instruction set.

Hatchling runs this as a build hook; `make kernels` runs it to rebuild a checkout in place.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "tokenloom_model/backends/cpu"
FOLDER = Path(__file__).resolve().parents[1] / "model_svc" / PACKAGE

# Without -ffp-contract=off the compiler fuses multiplies and adds differently per instruction set.
FLAGS = [
    *("-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno"),
    *("-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wall", "-Wextra"),
]
X86_BUILDS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
}


def compile_all(target: Path) -> list[Path]:
    builds: dict[str, list[str]] = {"portable": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        builds |= X86_BUILDS
    compiler = shlex.split(os.environ.get("CXX", "c++"))

    def compile_one(name: str) -> Path:
        library = target / f"lib{name}.so"
        source = FOLDER / "src" / "library.cpp"
        subprocess.run([*compiler, *FLAGS, *builds[name], source, "-o", library], check=True)
        return library

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_one, builds))


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        try:
            libraries = compile_all(FOLDER if version == "editable" else Path(self._scratch.name))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Building without the native CPU kernels: {error}")
            return
        if version != "editable":
            # The libraries are loaded with ctypes, so one wheel serves every Python version.
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{system}"
            for library in libraries:
                build_data["force_include"][str(library)] = f"{PACKAGE}/{library.name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


if __name__ == "__main__":
    try:
        compile_all(FOLDER)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The CPU kernels need a C++17 compiler (g++ or clang++): {error}")
