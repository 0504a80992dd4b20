import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.engines import BACKENDS, Bench, random_prompts
from tests.support.processes import DISTILGPT2, GPT2, SMOLLM2
from tokenloom.runtime.hub import ModelSource, fetch


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"original_max_position_embeddings": 32}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
CONFIGS = {
    "gpt2": ("gpt2", {}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False, "n_inner": 50}),
    "gpt2-erf": ("gpt2", {"activation_function": "gelu", "scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": ("gpt2", {"activation_function": "relu", "scale_attn_weights": False}),
    "llama": ("llama", {}),
    "llama-tied-sharded": ("llama", {"tie_word_embeddings": True, "shard": "60KB"}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama-one-kv-head": ("llama", {"num_key_value_heads": 1, "hidden_act": "gelu_pytorch_tanh"}),
    "rope-linear": ("llama", rope("linear", factor=3.0)),
    "rope-dynamic": ("llama", rope("dynamic", factor=3.0)),
    "rope-llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT),
    ),
    "rope-yarn": ("qwen2", rope("yarn", factor=8.0, **SHORT)),
    "rope-yarn-tuned": (
        "llama",
        rope("yarn", factor=8.0, beta_fast=4, truncate=False, mscale=2, mscale_all_dim=1, **SHORT),
    ),
    "mistral-window": ("mistral", {"sliding_window": 9}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-window-off": ("qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen2-late-window": ("qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 20, "tie_word_embeddings": True}),
    "qwen3-layer-types": (
        "qwen3",
        {**WINDOW, "attention_bias": True, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def assert_agrees(bench, model, lengths, tolerance):
    prompts = random_prompts(lengths, model.config.vocab_size)
    results = bench.greedy(prompts, 8, step_tokens=29)
    for prompt, (tokens, logits) in zip(prompts, results, strict=True):
        with torch.no_grad():
            expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
        assert tokens == expected.argmax(1).tolist()


@pytest.mark.parametrize("name", CONFIGS)
def test_tiny_random_models(name, tmp_path, caplog):
    model_type, options = CONFIGS[name]
    model = tiny.save_model(tmp_path, model_type, **options)
    assert ("shard" in options) == (tmp_path / "model.safetensors.index.json").exists()
    for backend in ("reference", BACKENDS[-1]):
        assert_agrees(Bench(tmp_path, backend), model, [1, 20, 70], 2e-4)
    assert "not options" not in caplog.text


@pytest.mark.parametrize("name", [GPT2, DISTILGPT2, SMOLLM2])
def test_real_checkpoints(name, caplog):
    folder = fetch(ModelSource.parse(name), weights=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_agrees(Bench(folder), model, [4, 50], 2e-3)
    assert "not options" not in caplog.text


def test_rotary_settings_as_older_releases_wrote_them(tmp_path):
    model = tiny.save_model(tmp_path, **rope("linear", factor=3.0))
    old = {
        "rope_parameters": None,
        "rope_theta": 500,
        "rope_scaling": {"type": "linear", "factor": 3},
    }
    tiny.edit_json(tmp_path / "config.json", **old)
    assert_agrees(Bench(tmp_path), model, [40], 2e-4)


def test_half_precision_checkpoints_are_computed_in_float32(tmp_path):
    tiny.save_model(tmp_path).bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_agrees(Bench(tmp_path), model, [40], 2e-4)
