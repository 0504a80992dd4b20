import dataclasses
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import formats, rows, tiny
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.errors import FatalError
from tokenloom_model import startup
from tokenloom_model.settings import WorkerSettings

SETTINGS = WorkerSettings(threads=1, kv_cache_tokens=64, step_tokens=8)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny.save_model(folder := tmp_path_factory.mktemp("phi"), "phi")
    return folder


@pytest.fixture
def folder(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "keep_freed_memory", lambda: None)
    return shutil.copytree(saved, tmp_path / "model")


def load(folder):
    return startup.load("any", folder, SETTINGS)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba"}, "'mamba', whose linear_attention layers"),
        ({"model_type": "rwkv"}, "'rwkv', which has no cache"),
        ({"model_type": "t5"}, "'t5', which is no causal language model"),
        ({"model_type": "bart", "is_encoder_decoder": True}, "'bart', which is an encoder with"),
        ({"model_type": "electra"}, "'electra', set up as an encoder"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "'own'.* never run"),
        ({"model_type": "opt", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"model_type": "opt", "architectures": ["OPTForQuestionAnswering"]}, "architectures"),
        ({"model_type": "opt", "hidden_size": "72"}, "OPTForCausalLM.*hidden_size"),
        ({"model_type": "opt", "ffn_dim": 2**31}, "the weights take"),
        ({"model_type": "opt"}, "has no tokenizer.json"),
        ({"model_type": "llama4", "text_config": {"quantization_config": {}}}, "text_config.quant"),
        ({"model_type": ["opt"]}, "model_type"),
    ],
)
def test_what_the_config_rules_out_is_refused_without_weights(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FatalError, match=named):
        startup.check(tmp_path, SETTINGS)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"intermediate_size": 91}, r"mlp.fc1.bias has shape \[90\]; config.json implies \[91\]"),
        ({"num_hidden_layers": 1}, "does not use, such as model.layers.1"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(folder, changes, named):
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(FatalError, match=named):
        load(folder)


def test_pickled_weights_are_refused(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(FatalError, match="pickled"):
        load(folder)


def test_a_class_that_ignores_position_ids_fails_its_trial(tmp_path):
    tiny.save_model(tmp_path, "trocr", decoder_ffn_dim=90, pad_token_id=0)
    with pytest.raises(FatalError, match=r"TrOCRForCausalLM .* differently"):
        load(tmp_path)


def test_code_that_a_checkpoint_names_is_never_run(folder, tmp_path):
    before = load(folder).fingerprint
    (folder / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    tiny.edit_json(folder / "config.json", auto_map=classes, attn_implementation="own/kernel")
    model = load(folder)
    assert rows.updates(rows.drain(model.engine, rows.greedy([5], 2)))
    assert (model.fingerprint, (tmp_path / "ran").exists()) == (before, False)


def test_the_fingerprint_follows_the_weights_and_options_but_not_the_place(saved, folder):
    fingerprints = [load(saved).fingerprint]
    assert load(folder).fingerprint == fingerprints[0]
    tiny.edit_json(folder / "config.json", layer_norm_eps=1e-3)
    fingerprints.append(load(folder).fingerprint)
    tensors = load_file(saved / "model.safetensors")
    save_file(tensors | {"lm_head.bias": tensors["lm_head.bias"] + 1}, folder / "model.safetensors")
    assert len({*fingerprints, load(folder).fingerprint}) == 3


@pytest.mark.parametrize(
    ("config", "context"),
    [
        ({"model_type": "bloom"}, 2048),
        ({"model_type": "mpt", "max_seq_len": 77}, 77),
        ({"text_config": {"max_position_embeddings": 99}}, 99),
        (
            {"max_position_embeddings": 999, "original_max_position_embeddings": 50}
            | {"rope_scaling": {"type": "longrope"}},
            50,
        ),
        ({"max_position_embeddings": 999, "attn_temperature_tuning": True, "floor_scale": 8}, 8),
    ],
)
def test_the_context_is_read_wherever_a_config_keeps_it(folder, config, context):
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 403}))
    assert read_card(folder).context_length == context


def test_attention_never_goes_to_cudnn_which_plans_for_every_length(folder):
    torch.backends.cuda.enable_cudnn_sdp(True)
    load(folder)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.triton
def test_on_a_gpu_no_kernel_is_first_used_by_a_request(folder, monkeypatch):
    from triton.runtime.interpreter import InterpretedFunction

    used, run = set(), InterpretedFunction.run
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda f, *a, **k: used.add(f) or run(f, *a, **k)
    )
    engine = startup.load("any", folder, dataclasses.replace(SETTINGS, device="cuda")).engine
    at_start = used.copy()
    constraint = formats.matcher(formats.tiny_matchers(tiny.byte_level_tokenizer()), "[a-f]{9}")
    work = rows.greedy([5], 1, constraint=constraint), rows.beams([6], 1, 2)
    assert rows.updates(rows.drain(engine, *work))
    assert used == at_start != set()


@pytest.mark.integration
def test_a_native_model_starts_without_transformers(tiny_model):
    program = """
import pathlib, sys
from tokenloom_model import settings, startup
folder, small = pathlib.Path(sys.argv[1]), settings.WorkerSettings(1, kv_cache_tokens=16)
startup.check(folder, small)
startup.load("any", folder, small)
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tiny_model], check=True, capture_output=True)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_low_precision_is_refused_on_the_cpu(folder, precision):
    settings = dataclasses.replace(SETTINGS, precision=precision, device="cpu")
    with pytest.raises(FatalError, match=f"only in float32, not in --precision {precision}"):
        startup.load("any", folder, settings)
