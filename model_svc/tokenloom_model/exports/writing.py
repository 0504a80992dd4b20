"""Writes an export."""

import dataclasses
from collections.abc import Callable, MutableMapping
from functools import partial
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor

from tokenloom.runtime.adapters import MERGE
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import MANIFEST, PACKED_WEIGHTS, Manifest, is_export, read_manifest
from tokenloom.runtime.model_files import (
    CONFIG,
    deciding_files,
    holds_adapter,
    is_gguf,
    is_licence,
    read_json,
)
from tokenloom.runtime.pooling_config import ENCODERS, read_pooling
from tokenloom.runtime.progress import Progress, no_progress
from tokenloom.runtime.release import release
from tokenloom.runtime.resources import available_cores
from tokenloom_model.backends.cpu.library import runnable_builds
from tokenloom_model.backends.cpu.ops import CpuOps
from tokenloom_model.backends.cpu.weights import Layer
from tokenloom_model.backends.ops import NUMERICS_VERSION
from tokenloom_model.calibration import round_weights
from tokenloom_model.exports.staging import staged
from tokenloom_model.generation_config import read_bans, read_sampling_defaults
from tokenloom_model.loading import FAMILIES, family_of, is_native_text, open_weights
from tokenloom_model.settings import AUTO_PRECISION
from tokenloom_model.weights.array_file import encode
from tokenloom_model.weights.base import LinearSpec, OnRead, Scope, Weights
from tokenloom_model.weights.export import PART, REPEATED, ExportedWeights, layer_size
from tokenloom_model.weights.quantised.methods import read_quantisation


class RecordedWeights(Weights):
    """Notes what a model's layers are given, which is all that an export must hold."""

    def __init__(self, source: Weights):
        self.values = source.values
        self._source = source
        self._given: dict[str, Tensor | Layer] = {}

    @property
    def unread(self) -> MutableMapping[str, Any]:
        return self._source.unread

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._given[name] = self._source.tensor(name, *shape)
        return tensor

    def linear(self, spec: LinearSpec) -> Any:
        layer = self._given[spec.name] = self._source.linear(spec)
        return layer

    def embedding_and_head(
        self, name: str, shape: tuple[int, int], tied: bool, head_name: str
    ) -> tuple[Any, Any]:
        embedding, head = self._source.embedding_and_head(name, shape, tied, head_name)
        self._given[name] = embedding
        if head is not embedding:
            self._given[head_name] = head
        return embedding, head

    def finish(self) -> str:
        return self._source.finish()

    def layer_sizes(self) -> dict[str, str]:
        return {
            name: layer_size(given.inputs, given.outputs, given.gated)
            for name, given in self._given.items()
            if isinstance(given, Layer)
        }

    def arrays(self) -> dict[str, Tensor]:
        """With the int8 copies that the layers have been given since."""
        arrays: dict[str, Tensor] = {}
        for name, given in self._given.items():
            if isinstance(given, Layer):
                arrays |= {
                    f"{name}{PART}{part}": given.arrays[part] for part in sorted(given.arrays)
                }
            else:
                arrays[name] = given
        return arrays


def check(folder: Path, precision: str) -> str:
    """Refuses what the small files rule out, and returns the precision to write."""
    if is_gguf(folder) or read_quantisation(folder):
        raise FatalError(
            f"{folder} cannot be exported: a GGUF file or a quantised checkpoint is served as it "
            "is; for an export, use the checkpoint that it was made from"
        )
    if holds_adapter(folder):
        raise FatalError(
            "this model has an adapter, which cannot be exported; export its base model and serve "
            f"it with --adapter, or {MERGE}"
        )
    if read_pooling(folder):
        raise FatalError(f"{folder} embeds or reranks, and cannot be exported; serve it as it is")
    own = read_manifest(folder).precision if is_export(folder) else "float32"
    precision = own if precision == AUTO_PRECISION else precision
    if own not in ("float32", precision):
        raise FatalError(
            f"the export {folder} is in {own}, so its weights are rounded already; "
            f"for {precision}, export the model it was made from"
        )
    if not (family := family_of(folder)):
        if (model_type := read_json(folder / CONFIG).get("model_type")) in FAMILIES:
            raise FatalError(
                f"this {model_type} cannot be exported: its config has an option that the native "
                "model lacks, such as soft-capping or a rope_scaling without rope_type, so it "
                "runs through transformers"
            )
        able = (name for name in FAMILIES if name not in ENCODERS)
        raise FatalError(
            f"model_type {model_type!r} cannot be exported; "
            f"only the native models can: {', '.join(able)}"
        )
    family.read_config(folder)
    if is_native_text(folder):
        read_sampling_defaults(folder)
    if not runnable_builds():
        raise FatalError("exporting needs the native CPU kernels; reinstall with a C++ compiler")
    read_bans(folder, read_card(folder))
    return precision


def write_export(
    name: str,
    folder: Path,
    target: Path,
    precision: str = AUTO_PRECISION,
    progress: Progress = no_progress,
) -> Manifest:
    """Exports the model in `folder`. `name` is recorded as its source."""
    precision = check(folder, precision)
    weights, facts = _pack(name, folder, precision, partial(progress, f"Packing {name}"))
    files = deciding_files(folder)
    licences = [path for path in folder.iterdir() if is_licence(path.name) and path.is_file()]
    copies = {path.name: path.read_bytes() for path in (*files, *licences)}
    metadata = {field: str(getattr(facts, field)) for field in REPEATED} | weights.layer_sizes()
    pieces = encode(weights.arrays(), metadata)
    with staged(target) as staging:
        for file_name, content in copies.items():
            (staging / file_name).write_bytes(content)
        path = staging / PACKED_WEIGHTS
        checksum = _write(path, pieces, partial(progress, f"Writing {target}"))
        manifest = dataclasses.replace(
            facts,
            files=sorted(file.name for file in files),
            weights_bytes=path.stat().st_size,
            weights_xxh128=checksum,
        )
        (staging / MANIFEST).write_text(manifest.to_json())
    return manifest


def _pack(
    name: str, folder: Path, precision: str, on_read: OnRead
) -> tuple[RecordedWeights, Manifest]:
    """Builds the model as a worker would. The manifest says nothing yet of the files."""
    ops = CpuOps(runnable_builds()[-1], available_cores(), precision)
    source = open_weights(folder, ops, on_read)
    weights = RecordedWeights(source)
    family = family_of(folder)
    assert family
    model = family(config := family.read_config(folder), at := Scope(weights, ops))
    config.report_unknown()
    identity, numerics = weights.finish(), NUMERICS_VERSION
    model.load_predictor(at)
    round_weights(model, folder)
    if model.gains_by_a_copy:
        ops.prepare_draft()
    if isinstance(source, ExportedWeights):
        name, identity = source.manifest.source, source.manifest.identity
        numerics = source.manifest.numerics if source.in_place else numerics
    facts = Manifest(name, release(), precision, identity, weights.values, numerics, [], 0, "")
    return weights, facts


def _write(path: Path, pieces: list[memoryview], on_written: Callable[[int, int], None]) -> str:
    """Returns the file's checksum."""
    digest, total = xxhash.xxh3_128(), sum(map(len, pieces))
    with path.open("xb") as file:
        for piece in pieces:
            file.write(piece)
            digest.update(piece)
            on_written(file.tell(), total)
    return digest.hexdigest()
