import json

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.engines import BACKENDS, Bench, random_prompts
from tests.support.processes import DISTILGPT2, GPT2, SMOLLM2
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom.runtime.model_config import TextConfig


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
    "gemma3": ("gemma3_text", tiny.GEMMA3 | {"num_hidden_layers": 5}),
    "gemma3-scaled-untied": (
        "gemma3_text",
        tiny.GEMMA3
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
        | {"attention_bias": True, "tie_word_embeddings": False},
    ),
    "smollm3": ("smollm3", tiny.SMOLLM3),
    "smollm3-window": (
        "smollm3",
        tiny.SMOLLM3 | WINDOW | {"attention_bias": True, "mlp_bias": True},
    ),
    "phi3-window": ("phi3", {"sliding_window": 9, "pad_token_id": 0}),
    "phi3-longrope": ("phi3", tiny.phi3(original=32) | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", tiny.MIXTRAL),
    "mixtral-window": ("mixtral", tiny.MIXTRAL | {"sliding_window": 9, "num_experts_per_tok": 5}),
    "qwen3-moe": ("qwen3_moe", tiny.EXPERTS | {"norm_topk_prob": True, "head_dim": 20}),
    "qwen3-moe-some-dense": (
        "qwen3_moe",
        tiny.EXPERTS
        | WINDOW
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"attention_bias": True, "hidden_act": "gelu"},
    ),
    "gpt-oss": ("gpt_oss", tiny.GPT_OSS),
    "gpt-oss-clamped": (
        "gpt_oss",
        tiny.GPT_OSS | {"initializer_range": 0.5, "num_hidden_layers": 1},
    ),
    "gpt-oss-unbiased": (
        "gpt_oss",
        tiny.GPT_OSS | {"attention_bias": False, "tie_word_embeddings": True},
    ),
    "qwen3.5": ("qwen3_5_text", tiny.QWEN35),
    "qwen3.5-by-interval": (
        "qwen3_5_text",
        tiny.QWEN35
        | {"layer_types": None, "full_attention_interval": 2, "linear_conv_kernel_dim": 2}
        | {"linear_num_value_heads": 2, "attention_bias": True, "tie_word_embeddings": True}
        | rope("yarn", factor=8.0, partial_rotary_factor=0.5, mrope_section=[2, 1, 1], **SHORT),
    ),
    "qwen3.5-moe": ("qwen3_5_moe_text", tiny.QWEN35_MOE),
    "gemma4-shared": ("gemma4_text", tiny.GEMMA4_SHARED),
    "gemma4-moe": ("gemma4_text", tiny.GEMMA4_MOE),
    "gemma4-all": (
        "gemma4_text",
        tiny.GEMMA4_MOE
        | tiny.GEMMA4_SHARED
        | {"attention_bias": True, "tie_word_embeddings": False, "final_logit_softcapping": None},
    ),
    "gemma4-unified": ("gemma4_unified_text", tiny.GEMMA4 | {"attention_k_eq_v": True}),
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


def test_qwen35_turns_a_whole_head_if_its_share_is_null(tmp_path):
    tiny.save_model(tmp_path, "qwen3_5_text", partial_rotary_factor=None, **tiny.QWEN35)
    tiny.edit_json(tmp_path / "config.json", partial_rotary_factor=None)  # Saving drops it.
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_agrees(Bench(tmp_path), model, [20], 2e-4)


def test_longrope_computes_a_sequence_again_as_it_outgrows_the_original_length(tmp_path):
    model, bench = tiny.save_model(tmp_path, "phi3", **tiny.phi3(original=32)), Bench(tmp_path)
    (prompt,) = random_prompts([28], tiny.VOCAB_SIZE)
    ((tokens, logits),) = bench.greedy([prompt], 10)
    with torch.no_grad():
        expected = [model(torch.tensor([prompt + tokens[:n]])).logits[0, -1] for n in range(10)]
    torch.testing.assert_close(logits, torch.stack(expected), atol=2e-4, rtol=0)
    for received in (3, 4, 5, 6):  # As another worker would go on.
        ((_, resumed),) = bench.greedy([prompt + tokens[:received]], 10 - received)
        assert torch.equal(resumed, logits[received:])


def published(model_type, **settings):
    return {"model_type": model_type, "torch_dtype": "bfloat16", "use_cache": True} | settings


# The settings that these checkpoints are published with, less the sizes in SHRUNK. Phi's factors
# are made up.
SHRUNK = {"vocab_size": tiny.VOCAB_SIZE, "intermediate_size": 32, "pad_token_id": 0}
GEMMA3_1B = {"cache_implementation": "hybrid", "attn_logit_softcapping": None, "head_dim": 256}
GEMMA3_1B |= {"final_logit_softcapping": None, "hidden_activation": "gelu_pytorch_tanh"}
GEMMA3_1B |= {"hidden_size": 1152, "num_attention_heads": 4, "num_key_value_heads": 1}
GEMMA3_1B |= {"query_pre_attn_scalar": 256, "rope_local_base_freq": 10000, "rope_scaling": None}
GEMMA3_1B |= {"rope_theta": 1000000, "sliding_window": 512, "sliding_window_pattern": 6}
PHI4_MINI = {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}}
PHI4_MINI |= dict.fromkeys(("attention_bias", "lm_head_bias", "mlp_bias"), False)
PHI4_MINI |= {"full_attn_mod": 1, "interpolate_factor": 1, "embd_pdrop": 0.0, "hidden_size": 3072}
PHI4_MINI |= {"num_attention_heads": 24, "num_key_value_heads": 8, "partial_rotary_factor": 0.75}
PHI4_MINI |= {"original_max_position_embeddings": 4096, "rope_theta": 10000.0}
PHI4_MINI |= {"sliding_window": 262144, "tie_word_embeddings": True}
PHI4_MINI["rope_scaling"] = {"type": "longrope", "short_factor": [1.0] * 48}
PHI4_MINI["rope_scaling"]["long_factor"] = [1.1**pair for pair in range(48)]
SMOLLM3_3B = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 4}
SMOLLM3_3B |= {"max_window_layers": 28, "no_rope_layer_interval": 4, "pretraining_tp": 2}
SMOLLM3_3B |= {"no_rope_layers": [1, 1, 1, 0], "rope_theta": 5000000.0, "rope_scaling": None}
SMOLLM3_3B |= {"sliding_window": None, "use_sliding_window": False, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("config", "layers", "context"),
    [
        (published("gemma3_text", **GEMMA3_1B), 6, 32_768),
        (published("phi3", **PHI4_MINI), 1, 131_072),
        (published("smollm3", **SMOLLM3_3B), 4, 65_536),
    ],
    ids=["gemma-3-1b", "phi-4-mini", "smollm3-3b"],
)
def test_published_settings_give_the_whole_context(tmp_path, caplog, config, layers, context):
    config = config | SHRUNK | {"num_hidden_layers": layers, "max_position_embeddings": context}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    kind, options = transformers.AutoModelForCausalLM, {"trust_remote_code": False}
    theirs = transformers.AutoConfig.from_pretrained(tmp_path, **options)
    model = kind.from_config(theirs, dtype=torch.float32, **options).eval()
    model.save_pretrained(tmp_path)
    path.write_text(json.dumps(config))
    assert TextConfig(tmp_path).context_length == context
    assert_agrees(Bench(tmp_path), model, [20], 1e-3)
    assert "not options" not in caplog.text


@pytest.mark.integration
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
