"""What the names of GGUF files say: which belong to one model, and how that is quantised."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from tokenloom.runtime.errors import FatalError

SUFFIX = ".gguf"
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.I | re.S)
_TAG = re.compile(
    r"(?<![a-z\d])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|(?:MX|NV)FP4)(?:_[a-z\d]{1,3})*(?![a-z\d])",
    re.I,
)
# An image encoder and the quantiser's statistics are GGUF files too. A model that was quantised
# with such statistics may say "imatrix" as well, but beside its tag.
_PROJECTOR, _STATISTICS = "mmproj", "imatrix"


def has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def split_names(name: str) -> list[str]:
    """All files of the model that `name` is a file of, in order."""
    if not (match := _SPLIT.fullmatch(name)) or not 0 < int(match[2]) <= int(match[3]):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def models_among(files: Iterable[str]) -> list[str]:
    """The first file of each model."""
    return sorted({split_names(name)[0] for name in files if _is_model(name)})


def _is_model(name: str) -> bool:
    base = PurePosixPath(name).name.lower()
    is_statistics = _STATISTICS in base and not _TAG.search(base)
    return has_suffix(base) and _PROJECTOR not in base and not is_statistics


def _stem(name: str) -> str:
    return match[1] if (match := _SPLIT.fullmatch(name)) else name[: -len(SUFFIX)]


def _tag(name: str) -> str:
    """The last in its path, or else its name."""
    tags: list[str] = _TAG.findall(_stem(name))
    return tags[-1].upper() if tags else _stem(name)


def listing(files: Iterable[str]) -> str:
    return ", ".join(sorted({_tag(name) for name in models_among(files)}))


def tagged(files: Iterable[str], tag: str, owner: str) -> str | None:
    """The first file of the model that has this tag or name. `owner` is for a message."""
    models, wanted = models_among(files), tag.lower()
    for found in (
        [name for name in models if wanted in (name.lower(), _stem(name).lower())],
        [name for name in models if wanted == _tag(name).lower()],
        [name for name in models if f"ud-{wanted}" == _tag(name).lower()],
    ):
        if len(found) > 1:
            raise FatalError(
                f"{owner} has several files tagged {tag}; give one of these as the tag: "
                + ", ".join(map(_stem, found))
            )
        if found:
            return found[0]
    return None
