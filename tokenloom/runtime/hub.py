"""Turns a `--model` value into a folder on disk, downloading from the Hugging Face hub."""

import io
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.runtime import model_files
from tokenloom.runtime.errors import FatalError, first_line
from tokenloom.runtime.manifest import MANIFEST, PACKED_WEIGHTS
from tokenloom.runtime.model_files import CONFIG, WEIGHTS, WEIGHTS_INDEX
from tokenloom.runtime.progress import Progress, no_progress

_HUB_TIMEOUT = 8.0
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSource:
    name: str  # What requests call it.
    location: str  # A folder, or a hub id with an optional @revision.

    @classmethod
    def parse(cls, value: str) -> "ModelSource":
        """A folder's own name may hold `=` or `@`, so a reading that finds a folder wins."""
        if os.path.isdir(value):
            return cls(value, value)
        named = [
            cls(value[:at], value[at + 1 :]) for at in range(1, len(value)) if value[at] == "="
        ]
        folders = [source for source in named if os.path.isdir(source.location)]
        return (*folders, *named, cls(value.partition("@")[0], value))[0]


def fetch(
    source: ModelSource,
    weights: bool,
    progress: Progress = no_progress,
    before_weights: Callable[[Path], None] = lambda folder: None,
    licences: bool = False,
) -> Path:
    """Only JSON, text and safetensors files are ever downloaded.

    If weights are to be downloaded, `before_weights` is first shown the small files, and may raise.
    """
    if folder := _local_folder(location := source.location):
        return folder
    import huggingface_hub  # Slow and large, and of no use to a role that is given folders.

    repository, _, revision = location.partition("@")
    try:
        info = huggingface_hub.model_info(
            repository, revision=revision or None, timeout=_HUB_TIMEOUT
        )
    except Exception as error:  # The hub client's errors have no common base.
        return _cached(repository, revision, error)
    listed = {sibling.rfilename for sibling in info.siblings or ()}
    model_files.refuse_adapter(f"model {location!r}", lambda name: name in listed)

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

    for name in sorted(listed):
        if (
            name in model_files.SMALL_FILES
            or name == MANIFEST
            or (licences and model_files.is_licence(name))
        ):
            get(name)
    folder = get(CONFIG).parent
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
    get(CONFIG, revision or None)
    return folder


def _local_folder(location: str) -> Path | None:
    """None if it may be a hub id."""
    folder = Path(location).expanduser()
    if location and folder.is_dir():
        return folder
    if folder.is_file():
        raise FatalError(f"model {location!r} is a file; give the folder that holds {CONFIG}")
    if location.startswith(("/", ".", "~")) or location.count("/") > 1:
        raise FatalError(f"model folder {location!r} does not exist")
    return None


def _cached(repository: str, revision: str, error: Exception) -> Path:
    import huggingface_hub

    try:
        config = huggingface_hub.try_to_load_from_cache(
            repository, CONFIG, revision=revision or None
        )
    except ValueError:
        config = None
    if isinstance(config, str):
        _log.info("Using the cached copy of %s; the hub said: %s", repository, first_line(error))
        return Path(config).parent
    location = f"{repository}@{revision}" if revision else repository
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
