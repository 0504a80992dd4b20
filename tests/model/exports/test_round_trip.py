"""An export is its source: the same fingerprint and the same bits."""

import json
import shutil

import psutil
import pytest
import torch
import xxhash
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.engines import NATIVE
from tests.support.exporting import behaviour, export, start
from tests.support.interpreter import interpreted
from tests.support.tiny_whisper import save_whisper
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.manifest import EXPORT_PRECISIONS, MANIFEST, PACKED_WEIGHTS
from tokenloom_model import startup
from tokenloom_model.backends.cpu.ops import CpuOps
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.exports import writing
from tokenloom_model.loading import load_model
from tokenloom_model.weights import export as weights

NEWER = {"gemma3_text": tiny.GEMMA3, "phi3": tiny.phi3(original=10), "smollm3": tiny.SMOLLM3}
NEWER |= {"mixtral": tiny.MIXTRAL, "qwen3_moe": tiny.EXPERTS, "gpt_oss": tiny.GPT_OSS}
NEWER |= {"qwen3_5_text": tiny.QWEN35, "qwen3_5_moe_text": tiny.QWEN35_MOE}
NEWER["gemma4_text"] = tiny.GEMMA4_MOE | tiny.GEMMA4_SHARED


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny.save_model(folder := tmp_path_factory.mktemp("source"), attention_bias=True, mlp_bias=True)
    return folder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("precision", EXPORT_PRECISIONS)
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2", "qwen3", "whisper", *NEWER])
def test_an_export_answers_as_its_source_did(tmp_path, model_type, precision):
    folder = tmp_path / "source"
    if model_type == "whisper":
        save_whisper(folder, encoder_layers=1, decoder_layers=1)
    else:
        tiny.save_model(folder, model_type, shard="100KB", **NEWER.get(model_type, {}))
    expected = behaviour(start(folder, precision))
    exported = export(folder, tmp_path / "export", precision)
    shutil.rmtree(folder)
    assert behaviour(start(exported.rename(tmp_path / "moved"))) == expected


@pytest.mark.parametrize("backend", ["reference", *NATIVE])
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16])
def test_a_float32_export_runs_on_every_cpu_back_end(source, tmp_path, backend, stored):
    folder = shutil.copytree(source, tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    save_file({k: v.to(stored) for k, v in tensors.items()}, folder / "model.safetensors")
    exported = export(folder, tmp_path / "export")
    assert load_file(exported / PACKED_WEIGHTS)["lm_head:panels"].dtype == stored
    assert behaviour(start(exported, backend=backend)) == behaviour(start(folder, backend=backend))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_gpu_gets_the_same_layers_from_an_export(source, tmp_path, precision):
    def layers(folder):
        ops, made = interpreted(precision), []
        prepare = ops.prepare_linear
        ops.prepare_linear = lambda *arguments: made.append(prepare(*arguments)) or made[-1]
        loaded = load_model(folder, ops)
        values = [
            (x.parts[0].rows.tolist(), x.bias is None or x.bias.tolist(), x.gated) for x in made
        ]
        return loaded.identity, loaded.weight_bytes, values

    assert layers(export(source, tmp_path / "export", precision)) == layers(source)


@pytest.mark.parametrize("precision", EXPORT_PRECISIONS)
def test_every_array_is_used_where_it_lies_in_the_file(source, tmp_path, monkeypatch, precision):
    path = export(source, tmp_path / "export", precision) / PACKED_WEIGHTS
    layers, restore = [], CpuOps.restore_linear

    def spy(*arguments):
        layers.append(restore(*arguments))
        return layers[-1]

    monkeypatch.setattr(CpuOps, "restore_linear", spy)
    start(path.parent)
    (mapping,) = [m for m in psutil.Process().memory_maps(False) if m.path == str(path)]
    first, last = (int(address, 16) for address in mapping.addr.split("-"))
    assert mapping.perms == "r--s"
    assert len(layers) == 10
    for layer in layers:
        assert ("codes" if precision == "int4" else "int8") in layer.arrays
        for array in layer.arrays.values():
            assert first <= array.data_ptr() < last
            assert array.data_ptr() % 64 == 0


def test_mapped_weights_are_not_memory_that_the_cache_may_take(source, tmp_path, monkeypatch):
    exported = export(source, tmp_path / "export")
    offered = []
    monkeypatch.setattr(CpuOps, "available_memory", lambda self: 1 << 30)
    monkeypatch.setattr(startup, "cache_blocks", lambda *given: offered.append(given[3]) or 32)
    start(source)
    start(exported)
    assert offered == [1 << 30, (1 << 30) - (exported / PACKED_WEIGHTS).stat().st_size]


def test_weights_must_fit_in_memory_as_they_are_held(source, tmp_path, monkeypatch):
    exported = export(source, tmp_path / "export", "int8")
    size = (source / "model.safetensors").stat().st_size
    monkeypatch.setattr(CpuOps, "available_memory", lambda self: size * 3 // 4)
    for folder in (exported, source):
        load_model(folder, open_backend("auto", 1, "int8"))
    with pytest.raises(FatalError, match="MiB in float32 and only"):
        load_model(source, open_backend("auto", 1))


def test_16_bit_weights_need_only_their_own_size_in_float32(tmp_path, monkeypatch):
    tiny.save_model(tmp_path).bfloat16().save_pretrained(tmp_path)
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(CpuOps, "available_memory", lambda self: size)
    assert load_model(tmp_path, open_backend("auto", 1)).weight_bytes > size


def test_an_export_can_be_the_draft_model(source, tmp_path):
    draft = export(source, tmp_path / "draft")
    for precision in ("float32", "int8"):
        drafting = start(source, precision, draft_model=str(draft))
        assert behaviour(drafting) == behaviour(start(source, precision))
    draft = export(source, tmp_path / "rounded", "int8")
    with pytest.raises(FatalError, match=r"precision, float32, and the export .* is in int8"):
        start(source, draft_model=str(draft))


def test_the_folder_holds_plain_files_that_other_tools_can_check(source, tmp_path):
    (folder := tmp_path / "snapshot").mkdir()
    for path in source.iterdir():
        (folder / path.name).symlink_to(path)
    for name in ("LICENSE.txt", "NOTICE", "license_check.py", "optimizer.pt"):
        (folder / name).write_text(name)
    exported = export(folder, tmp_path / "export", "bfloat16")
    small = ["config.json", "generation_config.json", "tokenizer.json"]
    assert set(contents(exported)) == {*small, "LICENSE.txt", "NOTICE", MANIFEST, PACKED_WEIGHTS}
    assert not any(path.is_symlink() for path in exported.iterdir())
    manifest = json.loads((exported / MANIFEST).read_text())
    assert (manifest["version"], manifest["files"]) == (1, small)
    digest = xxhash.xxh3_128((exported / PACKED_WEIGHTS).read_bytes())
    assert manifest["weights_xxh128"] == digest.hexdigest()
    with safe_open(exported / PACKED_WEIGHTS, "pt") as file:
        assert file.metadata()["precision"] == "bfloat16"
        norm = load_file(source / "model.safetensors")["model.norm.weight"]
        assert torch.equal(file.get_tensor("norm.weight"), norm)


@pytest.mark.parametrize("precision", EXPORT_PRECISIONS)
def test_every_way_to_an_export_gives_the_same_bytes(source, tmp_path, monkeypatch, precision):
    direct = export(source, tmp_path / "direct", precision)
    exact = export(source, tmp_path / "exact")
    assert contents(export(direct, tmp_path / "copy")) == contents(direct)
    assert contents(export(exact, tmp_path / "converted", precision)) == contents(direct)
    monkeypatch.setattr(writing, "runnable_builds", lambda: ["portable"])
    assert contents(export(source, tmp_path / "portable", precision)) == contents(direct)


def test_rounded_weights_are_not_rounded_again(source, tmp_path):
    exported = export(source, tmp_path / "export", "bfloat16")
    for precision in ("float32", "int8"):
        with pytest.raises(FatalError, match="is in bfloat16, so its weights are rounded already"):
            export(exported, tmp_path / "again", precision)


@pytest.mark.parametrize(
    ("precision", "settings", "named"),
    [
        ("int8", {"precision": "float32"}, "--precision float32"),
        ("float32", {"precision": "int8"}, "--precision int8"),
        ("bfloat16", {"backend": "reference"}, "--backend reference"),
        ("int8", {"device": "cuda"}, "--device cuda"),
    ],
)
def test_settings_that_an_export_cannot_run_with_are_named(
    source, tmp_path, precision, settings, named
):
    exported = export(source, tmp_path / "export", precision)
    with pytest.raises(FatalError, match=f"is in {precision}, so it cannot run with {named}"):
        start(exported, **settings)


def test_the_fingerprint_follows_an_edited_config(source, tmp_path):
    folders = shutil.copytree(source, tmp_path / "source"), export(source, tmp_path / "export")
    for folder in folders:
        tiny.edit_json(folder / "config.json", rms_norm_eps=1e-2)
    assert behaviour(start(folders[0])) == behaviour(start(folders[1])) != behaviour(start(source))


@pytest.mark.parametrize(("precision", "same"), [("float32", True), ("int8", False)])
def test_weights_that_older_numerics_rounded_do_not_pass_for_todays(
    source, tmp_path, monkeypatch, precision, same
):
    exported = export(source, tmp_path / "export", precision)
    for module in (weights, writing):
        monkeypatch.setattr(module, "NUMERICS_VERSION", 1000)
    for folder in (exported, export(exported, tmp_path / "copy")):
        assert (start(folder).fingerprint == start(source, precision).fingerprint) == same


def test_an_architecture_that_is_not_native_is_refused_by_name(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    tiny.edit_json(folder / "config.json", model_type="gpt_neox")
    with pytest.raises(FatalError, match=r"'gpt_neox' cannot be exported; .* gpt2, .*llama"):
        export(folder, tmp_path / "export")
    assert list(tmp_path.iterdir()) == [folder]
