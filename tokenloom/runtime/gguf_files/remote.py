"""A GGUF model on the Hugging Face hub: its header alone, and what earlier starts left of it."""

import contextlib
import filecmp
import tempfile
from pathlib import Path
from typing import IO
from urllib.parse import quote

import huggingface_hub
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

from tokenloom.runtime.errors import FatalError, fatal_os_errors, first_line
from tokenloom.runtime.gguf_files.header import CutError, read_header
from tokenloom.runtime.gguf_files.names import SUFFIX, tagged

_FIRST_TRY_BYTES = 1 << 20


def header_copy(location: str) -> Path:
    """Where the header of the model at `location` is kept, if it has been downloaded."""
    assets = Path(huggingface_hub.constants.HF_ASSETS_CACHE)
    return assets / "tokenloom" / "gguf-headers" / (quote(location, safe=":@") + SUFFIX)


def download_header(location: str, url: str) -> Path:
    """The file's opening, which holds the config and the tokenizer."""
    target = header_copy(location)
    with fatal_os_errors(f"write in {target.parent}"):
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=target.parent)
    with scratch, (path := Path(scratch.name, target.name)).open("wb") as file:
        try:
            _copy_header(url, file)
        except FatalError as error:
            raise FatalError(str(error).replace(str(path), url)) from error
        except Exception as error:  # The hub client's errors have no common base.
            raise FatalError(f"cannot download {url}: {first_line(error)}") from error
        # Another role on this host may be reading the copy that is there.
        if not (target.exists() and filecmp.cmp(path, target, shallow=False)):
            path.replace(target)
    return target


def _copy_header(url: str, file: IO[bytes]) -> None:
    """A header does not state its length, so it is parsed each time that the copy has doubled."""
    next_try = _FIRST_TRY_BYTES
    timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http_stream_backoff("GET", url, headers=build_hf_headers(), timeout=timeout) as response:
        response.raise_for_status()
        for chunk in response.iter_bytes(_FIRST_TRY_BYTES):
            file.write(chunk)
            file.flush()
            if file.tell() >= next_try:
                next_try *= 2
                with contextlib.suppress(CutError):
                    read_header(Path(file.name))
                    return
    read_header(Path(file.name))


def cached_model(repository: str, revision: str, tag: str) -> Path | None:
    """The first file of a model that was downloaded before."""
    try:
        snapshot = huggingface_hub.snapshot_download(
            repository, revision=revision or None, local_files_only=True, ignore_patterns="*"
        )
    except (OSError, ValueError):
        return None
    files = [str(path.relative_to(snapshot)) for path in Path(snapshot).rglob("*")]
    name = tagged(files, tag, f"the cached copy of {repository}")
    return Path(snapshot, name) if name else None
