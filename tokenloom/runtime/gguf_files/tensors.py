"""Finds a GGUF model's tensors in its files, and checks them all against its metadata."""

import mmap
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from tokenloom.runtime.errors import FatalError, fatal_os_errors
from tokenloom.runtime.gguf_files.config import architecture_of, read_config
from tokenloom.runtime.gguf_files.header import Header, TensorInfo, cut, damaged, read_header
from tokenloom.runtime.gguf_files.names import split_names

# Rotary settings that are kept as tensors, under their names among the others.
ROPE_FACTORS = ("frequency_factors", "short_factor", "long_factor")
_POPULATE = getattr(mmap, "MAP_POPULATE", 0)


class StoredTensor(NamedTuple):
    header: Header  # Of the file that it is in.
    info: TensorInfo
    # Set: each head of so many rows has its halves interleaved, as Llama's queries and keys do.
    interleaved: int = 0

    def mapped(self) -> memoryview:
        """A mapping of its own, so that its pages leave memory with the last view of them."""
        lead = self.info.start % mmap.ALLOCATIONGRANULARITY
        with self.header.open() as file, fatal_os_errors(f"read {self.header.path}"):
            mapping = mmap.mmap(
                *(file.fileno(), lead + self.info.bytes, mmap.MAP_SHARED | _POPULATE),
                prot=mmap.PROT_READ,
                offset=self.info.start - lead,
            )
        return memoryview(mapping)[lead:]


class _Expected(NamedTuple):
    stored: str
    name: str  # As the family's checkpoints have it.
    shape: tuple[int, ...]
    required: bool = True
    interleaved: int = 0


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """By the names that the model asks for. It reads only headers."""
    header = read_header(path)
    architecture, config = architecture_of(header), read_config(header)
    found, tensors = _gather(header), {}
    for each in _gpt2(config) if architecture == "gpt2" else _llama_like(config, architecture):
        if (tensor := found.pop(each.stored, None)) is None:
            if each.required:
                raise FatalError(f"{path} has no tensor {each.stored}, which {architecture} needs")
        elif tensor.info.shape != each.shape:
            raise FatalError(
                f"{tensor.header.path}: tensor {each.stored} has shape {list(tensor.info.shape)}, "
                f"but the metadata implies {list(each.shape)}"
            )
        else:
            tensors[each.name] = tensor._replace(interleaved=each.interleaved)
    if found:
        raise FatalError(
            f"{path} has {len(found)} tensors that {architecture} does not use, "
            f"such as {', '.join(sorted(found)[:3])}"
        )
    return tensors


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


def _weight(stored: str, name: str, *shape: int, required: bool = True) -> _Expected:
    return _Expected(f"{stored}.weight", f"{name}.weight", shape, required)


def _with_bias(
    stored: str, name: str, *shape: int, required: bool, interleaved: int = 0
) -> Iterator[_Expected]:
    """`required` is of the bias."""
    yield _weight(stored, name, *shape)._replace(interleaved=interleaved)
    yield _Expected(f"{stored}.bias", f"{name}.bias", shape[:1], required, interleaved)


def _gpt2(config: dict[str, Any]) -> Iterator[_Expected]:
    width, inner = config["hidden_size"], config["n_inner"]
    yield _weight("token_embd", "wte", config["vocab_size"], width)
    yield _weight("output", "lm_head", config["vocab_size"], width, required=False)
    yield _weight("position_embd", "wpe", config["max_position_embeddings"], width)
    yield from _with_bias("output_norm", "ln_f", width, required=True)
    layer = {
        ("attn_norm", "ln_1"): (width,),
        ("attn_qkv", "attn.c_attn"): (3 * width, width),
        ("attn_output", "attn.c_proj"): (width, width),
        ("ffn_norm", "ln_2"): (width,),
        ("ffn_up", "mlp.c_fc"): (inner, width),
        ("ffn_down", "mlp.c_proj"): (width, inner),
    }
    for n in range(config["num_hidden_layers"]):
        for (stored, name), shape in layer.items():
            yield from _with_bias(f"blk.{n}.{stored}", f"h.{n}.{name}", *shape, required=True)


def _llama_like(config: dict[str, Any], architecture: str) -> Iterator[_Expected]:
    width, head_dim = config["hidden_size"], config["head_dim"]
    yield _weight("token_embd", "embed_tokens", config["vocab_size"], width)
    yield _weight("output", "lm_head", config["vocab_size"], width, required=False)
    yield _weight("output_norm", "norm", width)
    pairs = (int(head_dim * config.get("partial_rotary_factor", 1)) // 2,)
    if architecture == "phi3":
        for length in ("short", "long"):
            yield _Expected(f"rope_factors_{length}.weight", f"{length}_factor", pairs, False)
    elif architecture in ("llama", "smollm3"):
        yield _Expected("rope_freqs.weight", "frequency_factors", pairs, False)

    for n in range(config["num_hidden_layers"]):
        for (stored, name), size in _norms(config, architecture).items():
            yield _weight(f"blk.{n}.{stored}", f"layers.{n}.{name}", size)
        for (stored, name), shape in _projections(config, architecture).items():
            turned = stored in ("attn_q", "attn_k")
            yield from _with_bias(
                *(f"blk.{n}.{stored}", f"layers.{n}.{name}_proj", *shape),
                required=architecture == "qwen2" and (turned or stored == "attn_v"),
                interleaved=head_dim if turned and architecture in ("llama", "smollm3") else 0,
            )


def _norms(config: dict[str, Any], architecture: str) -> dict[tuple[str, str], int]:
    width = config["hidden_size"]
    norms = {("attn_norm", "input_layernorm"): width}
    if architecture == "gemma3":
        norms["post_attention_norm", "post_attention_layernorm"] = width
        norms["ffn_norm", "pre_feedforward_layernorm"] = width
        norms["post_ffw_norm", "post_feedforward_layernorm"] = width
    else:
        norms["ffn_norm", "post_attention_layernorm"] = width
    if architecture in ("gemma3", "qwen3"):
        norms["attn_q_norm", "self_attn.q_norm"] = config["head_dim"]
        norms["attn_k_norm", "self_attn.k_norm"] = config["head_dim"]
    return norms


def _projections(
    config: dict[str, Any], architecture: str
) -> dict[tuple[str, str], tuple[int, int]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    outputs = {
        ("attn_output", "self_attn.o"): (width, queries),
        ("ffn_down", "mlp.down"): (width, inner),
    }
    if architecture == "phi3":
        return outputs | {
            ("attn_qkv", "self_attn.qkv"): (queries + 2 * keys, width),
            ("ffn_up", "mlp.gate_up"): (2 * inner, width),
        }
    return outputs | {
        ("attn_q", "self_attn.q"): (queries, width),
        ("attn_k", "self_attn.k"): (keys, width),
        ("attn_v", "self_attn.v"): (keys, width),
        ("ffn_gate", "mlp.gate"): (inner, width),
        ("ffn_up", "mlp.up"): (inner, width),
    }
