"""Turns a `--model` value into a folder or a GGUF file, downloading from the Hugging Face hub."""

import contextlib
import io
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenloom.runtime import model_files
from tokenloom.runtime.adapters import read_adapter_config
from tokenloom.runtime.errors import FatalError, fatal_os_errors, first_line
from tokenloom.runtime.gguf_files import names
from tokenloom.runtime.manifest import MANIFEST, PACKED_WEIGHTS
from tokenloom.runtime.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    WEIGHTS,
    WEIGHTS_INDEX,
)
from tokenloom.runtime.overlay import overlay
from tokenloom.runtime.progress import Progress, no_progress

_HUB_TIMEOUT = 8.0
_APART = "Give the base as --model, and the adapter as --adapter"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    name: str  # What requests call it.
    location: str  # A folder, a GGUF file, or a hub id with an optional :tag and @revision.

    @classmethod
    def parse(cls, value: str) -> "ModelSource":
        """A path may hold `=` or `@`, so a reading that finds a folder or a file wins."""
        if os.path.exists(value):
            return cls(value, value)
        named = [
            cls(value[:at], value[at + 1 :]) for at in range(1, len(value)) if value[at] == "="
        ]
        local = [source for source in named if os.path.exists(source.location)]
        return (*local, *named, cls(value.partition("@")[0], value))[0]


def fetch(
    source: ModelSource,
    weights: bool,
    progress: Progress = no_progress,
    before_weights: Callable[[Path], None] = lambda folder: None,
    licences: bool = False,
) -> Path:
    """Only JSON, text, safetensors and GGUF files are ever downloaded.

    If weights are to be downloaded, `before_weights` is first shown the small files, and may raise.
    A GGUF file's header takes their place. An adapter comes with its base model.
    """
    folder = _fetch(source.location, weights, progress, before_weights, licences)
    if not model_files.holds_adapter(folder):
        return folder
    adapter = read_adapter_config(folder)
    fetched = not weights and not _local_path(source.location)
    stored = model_files.has_weights(folder) or (folder / PACKED_WEIGHTS).exists()
    if (folder / CONFIG).exists() and (stored or fetched):
        return folder
    problem = f"the base model of the adapter {source.location!r}"
    if not adapter.base:
        raise FatalError(f"{problem} is not named. {_APART}")
    pinned = adapter.revision and not os.path.exists(adapter.base)
    try:
        location = f"{adapter.base}@{adapter.revision}" if pinned else adapter.base
        base = _fetch(location, weights, progress, lambda own: before_weights(overlay(folder, own)))
    except FatalError as error:
        raise FatalError(f"{problem} cannot be used: {error}. {_APART}") from error
    if model_files.holds_adapter(base) or model_files.is_gguf(base):
        raise FatalError(f"{problem}, {adapter.base}, must be a folder with no adapter of its own")
    return overlay(folder, base)


def fetch_adapter(source: ModelSource, progress: Progress = no_progress) -> Path:
    """Without its base model."""
    try:
        folder = _fetch(source.location, False, progress, adapter_weights=True)
    except FatalError as error:
        raise FatalError(f"--adapter {source.name}: {error}") from error
    if not model_files.holds_adapter(folder):
        raise FatalError(f"--adapter {source.name}: {source.location} has no {ADAPTER_CONFIG}")
    read_adapter_config(folder)
    return folder


def copy_at_hand(model: str, revision: str) -> Path | None:
    """A folder of that name, or what has been downloaded of that hub id."""
    return Path(model) if os.path.isdir(model) else _cached_folder(model, revision)


def _fetch(
    location: str,
    weights: bool,
    progress: Progress,
    before_weights: Callable[[Path], None] = lambda folder: None,
    licences: bool = False,
    adapter_weights: bool = False,
) -> Path:
    if path := _local_path(location):
        return path
    import huggingface_hub  # Slow and large, and of no use to a role that is given folders.

    repository, tag, revision = _parts(location)
    try:
        info = huggingface_hub.model_info(
            repository, revision=revision or None, timeout=_HUB_TIMEOUT
        )
    except Exception as error:  # The hub client's errors have no common base.
        return _cached(location, weights, error)
    listed = {sibling.rfilename for sibling in info.siblings or ()}

    def get(name: str, at: str | None = info.sha) -> Path:
        bar = _progress_bar(f"Downloading {repository} {name}", progress)
        try:
            return Path(
                huggingface_hub.hf_hub_download(repository, name, revision=at, tqdm_class=bar)
            )
        except Exception as error:
            raise FatalError(
                f"cannot download {name} of model {location!r}: {first_line(error)}"
            ) from error

    if tag:
        from tokenloom.runtime.gguf_files.remote import download_header  # It loads `gguf`.

        parts = names.split_names(_tagged_file(listed, repository, tag))
        cached = partial(huggingface_hub.try_to_load_from_cache, repository, revision=info.sha)
        if not all(isinstance(cached(name), str) for name in parts):
            url = huggingface_hub.hf_hub_url(repository, parts[0], revision=info.sha)
            header = download_header(location, url)
            if not weights:
                return header
            before_weights(header)
        first, *_ = map(get, parts)
        get(parts[0], revision or None)  # Records the revision's commit, as below.
        return first

    has_weights = bool(listed & {PACKED_WEIGHTS, WEIGHTS, WEIGHTS_INDEX})
    if adapted := bool(listed.intersection(model_files.ADAPTER_FILES)):
        read_adapter_config(get(ADAPTER_CONFIG).parent)
        if (weights or adapter_weights) and ADAPTER_WEIGHTS in listed:
            get(ADAPTER_WEIGHTS)
    elif not has_weights and (tags := names.listing(listed)):
        raise FatalError(
            f"model {location!r} holds GGUF files; choose one as {repository}:TAG, of: {tags}"
        )
    for name in sorted(listed):
        if (
            model_files.is_small_file(name)
            or name == MANIFEST
            or (licences and model_files.is_licence(name))
        ):
            get(name)
    main = ADAPTER_CONFIG if adapted and not has_weights else CONFIG
    folder = get(main).parent
    large = []
    if weights and PACKED_WEIGHTS in listed:
        large = [PACKED_WEIGHTS]
    elif weights and WEIGHTS in listed:
        large = [WEIGHTS]
    elif weights and WEIGHTS_INDEX in listed:
        large = model_files.shard_names(get(WEIGHTS_INDEX))
    if not all((folder / name).exists() for name in large):
        before_weights(folder)
    for name in large:
        get(name)
    # Asking by name records which commit the revision means, for a later start without the hub.
    # It comes last so that the record never points at a partial download.
    get(main, revision or None)
    return folder


def _parts(location: str) -> tuple[str, str, str]:
    """Of REPOSITORY[:TAG][@REVISION]."""
    model, _, revision = location.partition("@")
    repository, _, tag = model.partition(":")
    return repository, tag, revision


def _tagged_file(listed: set[str], repository: str, tag: str) -> str:
    if name := names.tagged(listed, tag, repository):
        return name
    if tags := names.listing(listed):
        raise FatalError(f"{repository} has no GGUF file tagged {tag}; it has: {tags}")
    raise FatalError(f"{repository} has no GGUF files; leave out :{tag}")


def _local_path(location: str) -> Path | None:
    """None if it may be a hub id."""
    path = Path(location).expanduser()
    if location and path.is_dir():
        known = (path / CONFIG).exists() or model_files.holds_adapter(path)
        if not known and (files := _gguf_files(path)):
            raise FatalError(
                f"model {location!r} is a folder with no {CONFIG}; "
                f"give the path of one of its GGUF files: {', '.join(files)}"
            )
        return path
    if path.is_file():
        if not (names.has_suffix(path.name) or _starts_as_gguf(path)):
            raise FatalError(
                f"model {location!r} is a file; give a GGUF file, or the folder that holds {CONFIG}"
            )
        return path
    if (model := _parts(location)[0]) != location and Path(model).expanduser().is_file():
        raise FatalError(f"model {model!r} is a file, which has no tag or revision; give it alone")
    if location.partition("@")[0].endswith(":"):
        raise FatalError(f"model {location!r} has an empty tag; give one, or leave out the colon")
    if names.has_suffix(location) and ":" not in location:
        raise FatalError(
            f"model file {location!r} does not exist; one on the Hugging Face hub is given as "
            "ID:TAG, such as owner/model-GGUF:Q4_K_M"
        )
    if location.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise FatalError(f"model folder {location!r} does not exist")
    return None


def _gguf_files(folder: Path) -> list[str]:
    return names.models_among(path.name for path in folder.glob("*"))


def _starts_as_gguf(path: Path) -> bool:
    """Ollama, for one, names a file by its hash."""
    with fatal_os_errors(f"read {path}"), path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _cached(location: str, weights: bool, error: Exception) -> Path:
    repository, tag, revision = _parts(location)
    if path := _cached_gguf(location, weights) if tag else _cached_folder(repository, revision):
        _log.info("Using the cached copy of %s; the hub said: %s", repository, first_line(error))
        return path
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        raise FatalError(
            f"model {location!r} is not a folder and was not found on the Hugging Face hub "
            f"(HTTP {status}); check the name, or set HF_TOKEN if it is private or gated"
        ) from error
    raise FatalError(
        f"model {location!r} is not a folder and cannot be fetched from the Hugging Face hub: "
        f"{first_line(error)}"
    ) from error


def _cached_folder(repository: str, revision: str) -> Path | None:
    import huggingface_hub

    with contextlib.suppress(ValueError):
        for name in (CONFIG, ADAPTER_CONFIG):
            path = huggingface_hub.try_to_load_from_cache(
                repository, name, revision=revision or None
            )
            if isinstance(path, str):
                return Path(path).parent
    return None


def _cached_gguf(location: str, weights: bool) -> Path | None:
    from tokenloom.runtime.gguf_files.remote import cached_model, header_copy

    repository, tag, revision = _parts(location)
    whole, header = cached_model(repository, revision, tag), header_copy(location)
    return whole or (header if not weights and header.exists() else None)


def _progress_bar(task: str, progress: Progress) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **options: Any):
            options.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **options)

        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if self.total:
                progress(task, int(self.n), int(self.total))

    return Bar
