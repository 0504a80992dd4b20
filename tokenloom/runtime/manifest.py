"""The file that describes an exported model. Every later release must read version 1."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_files import read_json

MANIFEST = "tokenloom.json"
# Not model.safetensors, which other programs would take for a checkpoint.
PACKED_WEIGHTS = "tokenloom.safetensors"
EXPORT_PRECISIONS = ("float32", "bfloat16", "int8", "int4")
VERSION = 1
AGAIN = "copy the export again, or make it anew"


@dataclass(frozen=True)
class Manifest:
    source: str
    release: str
    precision: str
    identity: str  # The hash of the checkpoint's values.
    values: int  # How many the checkpoint has.
    numerics: int  # The NUMERICS_VERSION that rounded the weights.
    files: list[str]  # The small files that decide answers.
    weights_bytes: int
    weights_xxh128: str

    def to_json(self) -> str:
        return json.dumps({"version": VERSION} | dataclasses.asdict(self), indent=2) + "\n"


def is_export(folder: Path) -> bool:
    """Either file tells, so that the lack of the other is reported as that."""
    return (folder / MANIFEST).exists() or (folder / PACKED_WEIGHTS).exists()


def read_manifest(folder: Path) -> Manifest:
    """Also checks that the small files are there, since a model would load without some of them."""
    path = folder / MANIFEST
    if not path.exists():
        raise FatalError(f"the export {folder} has no {MANIFEST}; {AGAIN}")
    values = read_json(path)

    def refusal(name: str, expected: str) -> FatalError:
        found = repr(values[name])[:80] if name in values else "missing"
        return FatalError(f"{path}: {name} is {found}, but must be {expected}; {AGAIN}")

    def field(name: str, kind: Any) -> Any:
        value = values.get(name)
        if kind is int and not (type(value) is int and value > 0):
            raise refusal(name, "a positive integer")
        if kind is str and not isinstance(value, str):
            raise refusal(name, "a string")
        if kind == list[str] and not (isinstance(value, list) and all(map(_is_file_name, value))):
            raise refusal(name, "a list of files' names")
        return value

    if (version := field("version", int)) > VERSION:
        raise FatalError(
            f"the export {folder} has format version {version}, and this release reads up to "
            f"version {VERSION}; upgrade Tokenloom, or export the model again with this release"
        )
    manifest = Manifest(**{f.name: field(f.name, f.type) for f in dataclasses.fields(Manifest)})
    if manifest.precision not in EXPORT_PRECISIONS:
        raise refusal("precision", f"one of {', '.join(EXPORT_PRECISIONS)}")
    if missing := [name for name in manifest.files if not (folder / name).is_file()]:
        raise FatalError(f"the export {folder} has no {', '.join(missing)}; {AGAIN}")
    return manifest


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and "/" not in name and 0 < len(name) < 64
