"""Converts a checkpoint to each peer's format, once."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.peers.process import ENVIRONMENT
from scripts.make_gguf import make_gguf

STORED = "stored"  # As a precision: the checkpoint's own.
_PYTHON = ENVIRONMENT / "bin" / "python"


def cached(peer: str, release: str, folder: Path, precision: str) -> Path:
    """`folder` is a hub snapshot, so its name is a revision."""
    target = ENVIRONMENT / "models" / folder.name / f"{release.replace(' ', '-')}-{precision}"
    if not target.exists():
        print(f"Converting a model for {peer} in {precision}, once", file=sys.stderr)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            _CONVERTERS[peer](folder, output := Path(scratch, "model"), precision)
            output.rename(target)
    return target


def cached_gguf(folder: Path, kind: str) -> Path:
    """From llama.cpp's own converter and quantiser."""
    target = ENVIRONMENT / "models" / folder.name / f"{kind}.gguf"
    if not target.exists():
        print(f"Making a GGUF file in {kind}, once", file=sys.stderr)
        target.parent.mkdir(parents=True, exist_ok=True)
        make_gguf(folder, target, kind)
    return target


def _run(module: str, *arguments: object, **environment: str) -> None:
    done = subprocess.run(
        [_PYTHON, "-m", module, *map(str, arguments)],
        env=os.environ | {"HF_HUB_OFFLINE": "1"} | environment,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{module} failed:\n{done.stdout}{done.stderr}")


def _openvino(folder: Path, output: Path, precision: str) -> None:
    formats = {
        "float32": ["--weight-format=fp32"],
        "int8": ["--weight-format=int8"],
        "int4": ["--weight-format=int4", "--group-size-fallback=adjust"],
        STORED: [],
    }
    _run(
        *("optimum.commands.optimum_cli", "export", "openvino", "--model", folder, output),
        *("--task", "text-generation-with-past"),
        *formats[precision],
        PYTHONPATH=str(ENVIRONMENT / "converter"),
    )


def _gguf(folder: Path, output: Path, precision: str) -> None:
    _run("benchmarks.peers.gguf_writing", folder, output, precision)


def _ctranslate2(folder: Path, output: Path, precision: str) -> None:
    _run(
        *("ctranslate2.converters.transformers", "--model", folder, "--output_dir", output),
        *("--quantization", precision),
    )


_CONVERTERS = {"OpenVINO": _openvino, "llama.cpp": _gguf, "CTranslate2": _ctranslate2}
