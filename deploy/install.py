"""Makes a virtual environment with one image's dependencies, at the versions in constraints.txt.

Usage, beside pyproject.toml: install.py TARGET FOLDER
"""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

SILERO = "silero-vad"  # It asks for torch, but a gateway reads only its weights.
ONLY_FOR_WORKERS = ("torch", "transformers", SILERO)
TARGETS = ("gateway", "tokenizer", "worker-cpu", "worker-cuda")


def requirements(target: str, project: Path) -> list[str]:
    listed = tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    if target.startswith("worker"):
        return listed
    return [each for each in listed if re.split(r"[^\w.-]", each)[0] not in ONLY_FOR_WORKERS]


def install(target: str, folder: Path) -> None:
    def pip(*arguments: str) -> None:
        command = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
        command += ["--no-cache-dir", "--constraint", "constraints.txt", *arguments]
        subprocess.run(command, check=True)

    venv.create(folder, symlinks=True)
    wanted = requirements(target, Path())
    if target == "worker-cpu" and (index := os.environ.get("TORCH_CPU_INDEX")):
        pip("--no-deps", "--index-url", index, "torch")  # Nothing else may come from there.
    if target == "worker-cuda":
        # The plain version is the CUDA build. `==` would also admit one such as 2.13.0+cpu.
        (version,) = re.findall(r"^torch==(.+)$", Path("constraints.txt").read_text(), re.M)
        wanted.append(f"torch==={version}")
    pip(*wanted)
    if target == "gateway":
        pip("--no-deps", SILERO)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in TARGETS:
        sys.exit(f"Usage: install.py {'|'.join(TARGETS)} FOLDER")
    install(sys.argv[1], Path(sys.argv[2]))
