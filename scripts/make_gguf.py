"""Makes GGUF files with llama.cpp's own converter and quantiser, for tests and benchmarks.

make llama-cpp
.venv/bin/python -m scripts.make_gguf CHECKPOINT_FOLDER model.gguf Q4_K_M
"""

import contextlib
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest import mock

_TOOLS = Path(__file__).resolve().parents[1] / ".tools"
LLAMA_CPP = _TOOLS / "llama.cpp"
FLOAT_TYPES = ("F32", "F16", "BF16")
_MISSING = "is not installed; run `make llama-cpp`"


class Conversion(NamedTuple):
    folder: Path
    target: Path
    type: str = "AUTO"  # One of FLOAT_TYPES, or the 16-bit one that suits the checkpoint.
    flags: tuple[str, ...] = ()
    pre_tokenizer: str = ""  # The converter can tell that of a published tokenizer only.


def make_gguf(folder: Path, target: Path, type: str) -> Path:
    """`type` is one of FLOAT_TYPES, or any that llama-quantize takes. `target` appears whole."""
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        floats = Path(scratch, "floats.gguf")
        if type.upper() in FLOAT_TYPES:
            convert([Conversion(folder, floats, type)])
            return floats.rename(target)
        convert([Conversion(folder, floats)])
        return quantise(floats, Path(scratch, "quantised.gguf"), type).rename(target)


def convert(conversions: Iterable[Conversion]) -> None:
    """In another process, since the converter has its own `gguf`. It takes seconds to start."""
    if not (LLAMA_CPP / "convert_hf_to_gguf.py").exists():
        raise RuntimeError(f"llama.cpp's converter {_MISSING}")
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        list(child.map(_convert, conversions))


def _convert(conversion: Conversion) -> None:
    sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]
    folder, target, type, flags, pre_tokenizer = conversion
    script = str(LLAMA_CPP / "convert_hf_to_gguf.py")
    sys.argv = [script, str(folder), f"--outfile={target}", f"--outtype={type.lower()}", *flags]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("logging.basicConfig"))  # It would log every tensor.
        if pre_tokenizer:
            guess = "conversion.base.TextModel.get_vocab_base_pre"
            stack.enter_context(mock.patch(guess, return_value=pre_tokenizer))
        runpy.run_path(script, run_name="__main__")


def quantise(source: Path, target: Path, type: str, *flags: str) -> Path:
    path = os.pathsep.join([str(_TOOLS / "bin"), *os.get_exec_path()])
    if not (program := shutil.which("llama-quantize", path=path)):
        raise RuntimeError(f"llama-quantize {_MISSING}")
    done = subprocess.run([program, *flags, source, target, type], capture_output=True)
    if done.returncode:
        raise RuntimeError(f"llama-quantize failed:\n{done.stderr.decode(errors='replace')}")
    return target


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    make_gguf(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
