"""Which release of Tokenloom this process runs."""

import functools
from importlib import metadata


@functools.cache
def release() -> str:
    try:
        return metadata.version("tokenloom")
    except metadata.PackageNotFoundError:
        return "not installed"
