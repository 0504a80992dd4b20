import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.engines import NATIVE
from tokenloom.runtime.errors import FatalError
from tokenloom_model import cache_size, startup
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.loading import load_model
from tokenloom_model.settings import WorkerSettings


def load(folder):
    return load_model(folder, open_backend("auto", 1))


@pytest.fixture
def folder(tmp_path):
    tiny.save_model(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mamba"}, "model_type is 'mamba'"),
        ({"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "2 labels"),
        ({"auto_map": {"AutoModelForCausalLM": "custom.Model"}}, "auto_map"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"add_cross_attention": True}, "add_cross_attention"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope_scaling.rope_type is 'longrope'"),
        ({"rope_parameters": {"mrope_section": [1, 2]}}, "rope_parameters.mrope_section"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"rope_parameters": {"rope_theta": 1}}, "rope_theta is 1"),
        ({"max_position_embeddings": 2**40}, "max_position_embeddings"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "layer_types"),
        ({"hidden_size": "72"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 91}, "gate_proj.weight has shape"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
        ({"num_hidden_layers": 3}, "no tensor layers.2"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder, changes, named):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=named):
        load(folder)


def test_an_option_that_transformers_does_not_know_either_is_reported(folder, caplog):
    tiny.edit_json(folder / "config.json", my_own_note=3)
    load(folder)
    assert "my_own_note" in caplog.text


def test_pickled_weights_are_refused(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FatalError, match="pickled"):
        load(folder)


def test_a_truncated_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(FatalError, match=r"cannot read .*model\.safetensors"):
        load(folder)


def test_a_config_saved_with_a_byte_order_mark_loads(folder):
    before = load(folder).identity
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert load(folder).identity == before


def test_the_fingerprint_follows_only_what_decides_answers(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "keep_freed_memory", lambda: None)

    def fingerprint(path, **settings):
        return startup.load("any", path, WorkerSettings(**settings)).fingerprint

    def changed(change):
        copy = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True)
        change(copy)
        return fingerprint(copy)

    def nudge(copy):
        tensors = load_file(folder / "model.safetensors")
        tensors["model.norm.weight"][0] += 1e-6
        save_file(tensors, copy / "model.safetensors")

    original = fingerprint(folder)
    tiny.save_model(tmp_path / "sharded", shard="60KB")
    shutil.copy(folder / "tokenizer.json", tmp_path / "sharded")
    assert fingerprint(tmp_path / "sharded") == original
    assert {fingerprint(folder, backend=b, threads=3, step_tokens=5) for b in NATIVE} == {original}
    others = {
        fingerprint(folder, backend="reference"),
        changed(nudge),
        changed(lambda copy: tiny.edit_json(copy / "config.json", rms_norm_eps=1e-3)),
        changed(lambda copy: tiny.edit_json(copy / "generation_config.json", eos_token_id=[2, 5])),
        changed(lambda copy: tiny.sentencepiece_tokenizer().save(str(copy / "tokenizer.json"))),
    }
    assert len(others - {original}) == 5


def test_the_cache_is_sized_from_the_memory_available():
    def blocks(available, **settings):
        return cache_size.cache_blocks(WorkerSettings(**settings), 1000, 160, available)

    assert blocks(100_000) == 50
    assert blocks(100_000, memory_fraction=0.25) == 25
    assert blocks(10**9, max_sequences=4) == 40
    assert blocks(100_000, kv_cache_tokens=33) == 3
    with pytest.raises(FatalError, match="--kv-cache-tokens 16000"):
        blocks(100_000, kv_cache_tokens=16_000)
    with pytest.raises(FatalError, match="no memory"):
        blocks(1_000)


def test_the_prefix_cache_keeps_in_proportion_to_the_weights_unless_told():
    def blocks(**settings):
        return cache_size.unused_blocks(WorkerSettings(**settings), 1 << 20, 400 << 20)

    assert blocks() == 300
    assert blocks(kv_cache_tokens=16_000) == 1000
    assert blocks(kv_cache_tokens=16_000, prefix_cache_tokens=160) == 10
    assert blocks(prefix_cache=False) == 0
