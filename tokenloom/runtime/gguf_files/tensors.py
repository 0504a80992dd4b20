"""Finds a GGUF model's tensors in its files, and checks them all against its metadata."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tokenloom.runtime.errors import FatalError, fatal_os_errors
from tokenloom.runtime.gguf_files.config import architecture_of, read_config
from tokenloom.runtime.gguf_files.header import Header, TensorInfo, cut, damaged, read_header
from tokenloom.runtime.gguf_files.names import split_names
from tokenloom.runtime.gguf_files.tensor_names import Expected, Fusible, expected_tensors


class StoredTensor(NamedTuple):
    header: Header  # Of the file that it is in.
    info: TensorInfo
    # Set: each head of so many rows has its halves interleaved, as Llama's queries and keys do.
    interleaved: int = 0


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """By the names that the model asks for. It reads only headers."""
    header = read_header(path)
    architecture, config = architecture_of(header), read_config(header)
    found, tensors = _gather(header), dict[str, StoredTensor]()
    if not any(".nextn." in name for name in found):
        # transformers saves a model without its predictor, which the converter still counts.
        config.pop("mtp_num_hidden_layers", None)
    elif not any(name.startswith("blk.0.") for name in found):
        raise FatalError(
            f"{path} holds only a multi-token predictor; name the file that has the model"
        )
    for expected in expected_tensors(config, architecture):
        parts = expected.parts if isinstance(expected, Fusible) else (expected,)
        if whole := found.pop(expected.stored, None):
            tensors |= _cut(whole, parts)
            continue
        for part in parts:
            if tensor := found.pop(part.stored, None):
                tensors |= _cut(tensor, (part,))
            elif part.otherwise:
                tensors[part.name] = tensors[part.otherwise]
            elif part.required:
                raise FatalError(f"{path} has no tensor {part.stored}, which {architecture} needs")
    if found:
        raise FatalError(
            f"{path} has {len(found)} tensors that {architecture} does not use, "
            f"such as {', '.join(sorted(found)[:3])}"
        )
    return tensors


def _cut(tensor: StoredTensor, parts: tuple[Expected, ...]) -> dict[str, StoredTensor]:
    """Into the parts' rows, for each expert."""
    info, experts = tensor.info, parts[0].experts
    rows = sum(part.shape[0] for part in parts)
    shape = (*([experts] if experts else []), rows, *parts[0].shape[1:])
    if info.shape not in (shape, shape[rows == 1 and not experts :]):  # One row may be a vector.
        raise FatalError(
            f"{tensor.header.path}: tensor {info.name} has shape {list(info.shape)}, "
            f"but the metadata implies {list(shape)}"
        )
    cut, start = {}, info.start
    for expert in range(experts or 1):
        for part in parts:
            size = info.bytes * part.shape[0] // (rows * (experts or 1))
            own = info._replace(shape=part.shape, start=start, bytes=size)
            cut[part.name.format(expert)] = StoredTensor(tensor.header, own, part.interleaved)
            start += size
    return cut


def _gather(first: Header) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for header in _parts(first):
        _check_extents(header)
        _check_ending(header)
        for info in header.tensors:
            if info.name in found:
                if (other := found[info.name].header) is header:
                    raise damaged(header.path, f"it has tensor {info.name} twice")
                raise _foreign(header, first, f"{other.path.name} has tensor {info.name} too")
            found[info.name] = StoredTensor(header, info)
    if (stated := first.get("split.tensors.count", len(found))) != len(found):
        raise FatalError(
            f"the parts of {first.path} have {len(found)} tensors and should have {stated}; "
            "download them all again"
        )
    return found


def _parts(first: Header) -> Iterator[Header]:
    yield first
    if (count := first.get("split.count", 0)) <= 1:
        return
    names = split_names(first.path.name)
    if len(names) != count or names[0] != first.path.name:
        raise FatalError(
            f"{first.path} is the first of {count} parts, so its name must end with "
            f"-00001-of-{count:05}.gguf for the others to be found"
        )
    for number, path in enumerate(map(first.path.with_name, names[1:]), 1):
        if not path.exists():
            raise FatalError(f"{path} is missing: it is part {number + 1} of {count} of the model")
        header = read_header(path)
        expected = {key: first.values.get(key) for key in ("split.count", "split.tensors.count")}
        for key, value in (expected | {"split.no": number}).items():
            if (stated := header.values.get(key)) != value:
                raise _foreign(header, first, f"its {key} is {stated!r:.80}, not {value}")
        yield header


def _foreign(header: Header, first: Header, how: str) -> FatalError:
    return FatalError(f"{header.path} does not belong with {first.path.name}: {how}")


def _check_extents(header: Header) -> None:
    ordered = sorted(header.tensors, key=lambda info: info.start)
    for info, following in pairwise(ordered):
        if info.start + info.bytes > following.start:
            raise damaged(header.path, f"tensors {info.name} and {following.name} overlap")
    if ordered and (end := ordered[-1].start + ordered[-1].bytes) > header.stamp.size:
        raise cut(header.path, header.stamp.size, f"its tensors need {end}")


def _check_ending(header: Header) -> None:
    """A download that reserves its space first leaves zeros. One matrix may really be so."""
    matrices = sorted(info.start for info in header.tensors if len(info.shape) > 1)
    if len(matrices) < 2:
        return
    with header.open() as file, fatal_os_errors(f"read {header.path}"):
        file.seek(matrices[-2])
        if not any(piece.strip(b"\0") for piece in iter(partial(file.read, 1 << 16), b"")):
            raise damaged(header.path, "its last tensors are all zeros, as after a broken download")
