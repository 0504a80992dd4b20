"""Whatever has happened to an export, the kernels are never given it."""

import json
import shutil

import pytest

from tests.support import tiny
from tests.support.exporting import behaviour, export, start
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import MANIFEST, PACKED_WEIGHTS
from tokenloom_model.weights.array_file import ArrayFile


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    tiny.save_model(source := tmp_path_factory.mktemp("source"))
    return export(source, tmp_path_factory.mktemp("export"))


@pytest.fixture
def folder(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "export")


@pytest.mark.parametrize(
    "name", [MANIFEST, PACKED_WEIGHTS, "config.json", "generation_config.json", "tokenizer.json"]
)
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(FatalError, match=f"the export .* has no {name}; copy"):
        start(folder)


@pytest.mark.parametrize("size", [0, 5, 130, 100_000, 10_000_000])
def test_weights_of_the_wrong_length_are_refused(folder, size):
    with (folder / PACKED_WEIGHTS).open("r+b") as file:
        file.truncate(size)
    with pytest.raises(FatalError, match=f"{PACKED_WEIGHTS} is damaged: it has {size} bytes"):
        start(folder)


@pytest.mark.parametrize("at", [0, 7, 301, 200_001, -1])
def test_any_changed_bit_is_refused(folder, tmp_path, at):
    data = bytearray((folder / PACKED_WEIGHTS).read_bytes())
    data[at] ^= 1
    (folder / PACKED_WEIGHTS).write_bytes(data)
    with pytest.raises(FatalError, match=r"is damaged: .* weights_xxh128"):
        start(folder)
    with pytest.raises(FatalError, match="is damaged"):
        export(folder, tmp_path / "again")


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("norm.weight", {"data_offsets": [1 << 30, (1 << 30) + 288]}, "outside the file"),
        ("norm.weight", {"data_offsets": [4, 292]}, "64-byte boundary"),
        ("norm.weight", {"shape": [73]}, "norm.weight is not valid"),
        ("norm.weight", {"dtype": "F64"}, "norm.weight is not valid"),
        ("norm.weight", {"dtype": "F16", "shape": [144]}, "not a float32 tensor"),
        ("lm_head:scales", {"shape": [13, 32]}, "in lm_head, scales"),
    ],
)
def test_a_wrong_header_is_refused_even_if_the_manifest_agrees(folder, name, changes, named):
    path = folder / PACKED_WEIGHTS
    whole = path.read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = json.loads(whole[8 : 8 + length])
    header[name] |= changes
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % 64)
    path.write_bytes(len(text).to_bytes(8, "little") + text + whole[8 + length :])
    size, checksum = path.stat().st_size, ArrayFile(path).checksum()
    tiny.edit_json(folder / MANIFEST, weights_bytes=size, weights_xxh128=checksum)
    with pytest.raises(FatalError, match=named):
        start(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"version": 2, "precision": "int4"}, "format version 2, .* upgrade"),
        ({"version": "1"}, "version is '1', but must be a positive integer"),
        ({"precision": "int4"}, "precision is 'int4'"),
        ({"precision": "int8"}, "precision is 'int8', but .* was written with 'float32'"),
        ({"identity": "0"}, "identity is '0'"),
        ({"files": ["../config.json"]}, "files is"),
        ({"weights_xxh128": None}, "weights_xxh128 is None"),
    ],
)
def test_a_wrong_manifest_is_refused_by_its_field(folder, changes, named):
    tiny.edit_json(folder / MANIFEST, **changes)
    with pytest.raises(FatalError, match=named):
        start(folder)


def test_a_manifest_may_be_saved_again_and_gain_fields(intact, folder):
    values = json.loads((folder / MANIFEST).read_text()) | {"note": "ours"}
    (folder / MANIFEST).write_text(json.dumps(values, indent=4), "utf-8-sig", newline="\r\n")
    assert behaviour(start(folder)) == behaviour(start(intact))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"vocab_size": 4000}, "in embed_tokens"),
        ({"vocab_size": tiny.VOCAB_SIZE + 1}, "in embed_tokens"),
        ({"hidden_size": 144}, "in embed_tokens"),
        ({"intermediate_size": 91}, "in layers.0.mlp.gate_up_proj"),
        ({"num_hidden_layers": 3}, "there is no layers.2"),
        ({"num_hidden_layers": 1}, "not used, such as layers.1"),
    ],
)
def test_the_config_of_another_model_is_refused(folder, changes, named):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=f"not of the model that config.json describes.*{named}"):
        start(folder)
