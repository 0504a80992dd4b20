"""The build hook that takes the client's files from the source of the whole project."""

import re
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PATTERNS = ("__init__.py", "py.typed", "tls.py", "client/**/*.py", "v1/__init__.py")


def client_files(package: Path) -> set[Path]:
    """The client and the stubs that it imports, directly or through other stubs."""
    files: set[Path] = set()
    found = {path for pattern in PATTERNS for path in package.glob(pattern)}
    while found:
        files |= found
        source = "\n".join(path.read_text(encoding="utf-8") for path in found)
        protos = set(re.findall(r"(\w+)_pb2", source))
        found = {stub for name in protos for stub in package.glob(f"v1/{name}_pb2*.py*")} - files
    return files


class ClientFiles(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        # A source distribution carries the files that a checkout has one folder up.
        root = here if (here / "PKG-INFO").exists() else here.parent
        if not (root / "tokenloom/client").is_dir():
            raise FileNotFoundError(f"no tokenloom/client in {root}: build in a whole checkout")
        for path in sorted(client_files(root / "tokenloom")):
            build_data["force_include"][str(path)] = path.relative_to(root).as_posix()
        section = "extra_metadata" if self.target_name == "wheel" else "force_include"
        build_data[section][str(root / "LICENSE")] = "LICENSE"
