"""Writes the Python stubs for protos/. With --check, fails if the committed ones differ."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# A stub refuses any runtime older than its generator, though it uses nothing new. Installs get
# their floors from pyproject.toml, and `make gpu-check` must run on whatever a host has.
VERSION_GUARDS = re.compile(
    r"^from google.protobuf import runtime_version .*?\n"
    r"|^_runtime_version.ValidateProtobufRuntimeVersion\(.*?^\)\n"
    r"|^GRPC_GENERATED_VERSION = .*?^    \)\n",
    re.MULTILINE | re.DOTALL,
)
# Older releases of grpcio, which tokenloom-client supports, refuse this argument of a call.
REGISTERED_METHOD = re.compile(r",\s+_registered_method=True")


def stubs_in(root: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in (root / "tokenloom/v1").glob("*_pb2*.py*")}


def generate(root: Path) -> None:
    protos = sorted((ROOT / "protos").rglob("*.proto"))
    outputs = [f"--python_out={root}", f"--grpc_python_out={root}"]
    outputs += [f"--mypy_out=quiet:{root}", f"--mypy_grpc_out=quiet:{root}"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For the plugins.
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos],
        check=True,
        env=os.environ | {"PATH": path},
    )
    for stub in (root / "tokenloom/v1").glob("*_pb2*.py"):
        stub.write_text(REGISTERED_METHOD.sub("", VERSION_GUARDS.sub("", stub.read_text())))


if __name__ == "__main__":
    if sys.argv[1:] == ["--check"]:
        with tempfile.TemporaryDirectory() as scratch:
            generate(Path(scratch))
            if stubs_in(Path(scratch)) != stubs_in(ROOT):
                sys.exit("The stubs in tokenloom/v1 differ from protos/. Run `make stubs`.")
    else:
        generate(ROOT)
