"""The newer families as they are published: their config files, nesting and tensor names.

The settings are those of the published files. Only the sizes in SHRUNK, and the numbers of layers
and experts, are smaller.
"""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.model.models.test_against_transformers import assert_agrees
from tests.support import tiny
from tests.support.engines import Bench
from tests.support.exporting import behaviour, start
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import TextConfig
from tokenloom_model.loading import family_of
from tokenloom_model.weights.safetensors_files import StoredTensor

SHRUNK = {"vocab_size": tiny.VOCAB_SIZE, "hidden_size": 64, "bos_token_id": 1, "eos_token_id": 2}
USUAL = {"attention_dropout": 0.0, "initializer_range": 0.02, "use_cache": True} | SHRUNK
ROUTED = {"output_router_logits": False, "router_aux_loss_coef": 0.001}

MIXTRAL = USUAL | ROUTED | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
MIXTRAL |= {"hidden_act": "silu", "intermediate_size": 32, "max_position_embeddings": 32768}
MIXTRAL |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 1}
MIXTRAL |= {"num_experts_per_tok": 2, "num_local_experts": 8, "rms_norm_eps": 1e-05}
MIXTRAL |= {"rope_theta": 1000000.0, "sliding_window": None, "tie_word_embeddings": False}

QWEN3_MOE = USUAL | ROUTED | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
QWEN3_MOE |= {"attention_bias": False, "decoder_sparse_step": 1, "head_dim": 128}
QWEN3_MOE |= {"hidden_act": "silu", "intermediate_size": 6144, "max_position_embeddings": 40960}
QWEN3_MOE |= {"max_window_layers": 48, "mlp_only_layers": [], "moe_intermediate_size": 32}
QWEN3_MOE |= {"norm_topk_prob": True, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_MOE |= {"num_experts": 16, "num_experts_per_tok": 8, "num_hidden_layers": 1}
QWEN3_MOE |= {"rope_scaling": None, "rope_theta": 1000000.0, "sliding_window": None}
QWEN3_MOE |= {"rms_norm_eps": 1e-06, "tie_word_embeddings": False, "use_sliding_window": False}

GPT_OSS = USUAL | ROUTED | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
GPT_OSS |= {"attention_bias": True, "experts_per_token": 4, "head_dim": 64, "hidden_act": "silu"}
GPT_OSS |= {"initial_context_length": 4096, "intermediate_size": 64, "num_hidden_layers": 2}
GPT_OSS |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
GPT_OSS |= {"max_position_embeddings": 131072, "num_attention_heads": 64, "num_key_value_heads": 8}
GPT_OSS |= {"num_experts_per_tok": 4, "num_local_experts": 8, "rms_norm_eps": 1e-05}
GPT_OSS |= {"rope_theta": 150000, "swiglu_limit": 7.0, "tie_word_embeddings": False}
GPT_OSS["rope_scaling"] = {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0, "truncate": False}
GPT_OSS["rope_scaling"] |= {"original_max_position_embeddings": 4096, "rope_type": "yarn"}

QWEN35 = USUAL | {"attention_bias": False, "attn_output_gate": True, "full_attention_interval": 4}
QWEN35 |= {"head_dim": 256, "hidden_act": "silu", "linear_conv_kernel_dim": 4}
QWEN35 |= {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "num_hidden_layers": 4}
QWEN35 |= {"linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_value_head_dim": 128}
QWEN35 |= {"max_position_embeddings": 262144, "mlp_only_layers": [], "mamba_ssm_dtype": "float32"}
QWEN35 |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False}
QWEN35 |= {"num_key_value_heads": 2, "rms_norm_eps": 1e-06}
QWEN35["rope_parameters"] = {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
QWEN35["rope_parameters"] |= {"rope_type": "default", "rope_theta": 10000000}
QWEN35["rope_parameters"] |= {"partial_rotary_factor": 0.25}
QWEN35_08B = QWEN35 | {"linear_num_value_heads": 16, "num_attention_heads": 8}
QWEN35_08B |= {"intermediate_size": 32, "tie_word_embeddings": True}
QWEN35_A3B = QWEN35 | ROUTED | {"linear_num_value_heads": 32, "num_attention_heads": 16}
QWEN35_A3B |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
QWEN35_A3B |= {"num_experts": 16, "num_experts_per_tok": 8}
QWEN_SEES = {"image_token_id": 248056, "video_token_id": 248057, "vision_end_token_id": 248054}
QWEN_SEES["vision_config"] = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
QWEN_SEES["vision_config"] |= {"out_hidden_size": 64, "num_position_embeddings": 4}

GEMMA4 = USUAL | {"attention_bias": False, "final_logit_softcapping": 30.0, "head_dim": 256}
GEMMA4 |= {"global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh", "pad_token_id": 0}
GEMMA4 |= {"intermediate_size": 32, "rms_norm_eps": 1e-06, "tie_word_embeddings": True}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
GEMMA4 |= {"vocab_size_per_layer_input": tiny.VOCAB_SIZE, "max_position_embeddings": 131072}
GEMMA4["rope_parameters"] = {
    "full_attention": {
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
        "rope_type": "proportional",
    },
    "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
}
GEMMA4_E2B = GEMMA4 | {"attention_k_eq_v": False, "enable_moe_block": False, "sliding_window": 512}
GEMMA4_E2B |= dict.fromkeys(("expert_intermediate_size", "num_experts", "top_k_experts"))
GEMMA4_E2B |= dict.fromkeys(("num_global_key_value_heads", "use_bidirectional_attention"))
GEMMA4_E2B |= {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 2}
GEMMA4_E2B |= {"num_attention_heads": 8, "num_key_value_heads": 1, "use_double_wide_mlp": True}
GEMMA4_A4B = GEMMA4 | {"attention_k_eq_v": True, "enable_moe_block": True, "sliding_window": 1024}
GEMMA4_A4B |= {"hidden_size_per_layer_input": 0, "moe_intermediate_size": 32, "num_experts": 16}
GEMMA4_A4B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "top_k_experts": 8}
GEMMA4_A4B |= {"num_global_key_value_heads": 2, "num_kv_shared_layers": 0}
GEMMA4_A4B |= {"use_bidirectional_attention": "vision", "use_double_wide_mlp": False}
GEMMA_SEES = {
    "image_token_id": 258880,
    "eoa_token_index": 258883,
    "vision_soft_tokens_per_image": 280,
}
GEMMA_SEES["vision_config"] = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
GEMMA_SEES["vision_config"] |= {"position_embedding_size": 4}
GEMMA_HEARS = {"audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "output_proj_dims": 8}}


def nested(model_type, name, text, others):
    whole = {"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"]}
    whole["tie_word_embeddings"] = text.get("tie_word_embeddings", False)
    return whole | others | {"text_config": text | {"model_type": f"{model_type}_text"}}


PUBLISHED = {
    "Mixtral-8x7B": MIXTRAL,
    "Qwen3-30B-A3B": QWEN3_MOE,
    "gpt-oss-20b": GPT_OSS,
    "Qwen3.5-0.8B": nested("qwen3_5", "Qwen3_5", QWEN35_08B, QWEN_SEES),
    "Qwen3.5-35B-A3B": nested("qwen3_5_moe", "Qwen3_5Moe", QWEN35_A3B, QWEN_SEES),
    "gemma-4-E2B": nested("gemma4", "Gemma4", GEMMA4_E2B, GEMMA_SEES | GEMMA_HEARS),
    "gemma-4-26B-A4B": nested("gemma4", "Gemma4", GEMMA4_A4B, GEMMA_SEES),
}


def save(folder, config, **options):
    (path := folder / "config.json").write_text(json.dumps(config))
    theirs = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    model = getattr(transformers, config["architectures"][0])(theirs).eval()
    model.save_pretrained(folder, **options)
    path.write_text(json.dumps(config))
    model.config.vocab_size = tiny.VOCAB_SIZE
    return model


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_runs_natively_and_nothing_but_the_text_is_read(
    tmp_path, caplog, monkeypatch, name
):
    config, read, load = PUBLISHED[name], [], StoredTensor.load
    model = save(tmp_path, config, save_original_format=not name.startswith("Qwen3.5"))
    monkeypatch.setattr(StoredTensor, "load", lambda it, *to: read.append(it.key) or load(it, *to))
    assert_agrees(Bench(tmp_path), model, [20], 1e-3)
    context = config.get("text_config", config)["max_position_embeddings"]
    assert TextConfig(tmp_path).context_length == context
    assert "not options" not in caplog.text
    if "text_config" in config:
        assert any("vis" in key for key in load_file(tmp_path / "model.safetensors"))
        assert all(key.startswith(("model.language_model.", "lm_head.")) for key in read)


def with_tensors(folder, change):
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("kind", "options"), [("mixtral", tiny.MIXTRAL), ("qwen3_5_moe_text", tiny.QWEN35_MOE)]
)
def test_experts_in_one_tensor_or_in_many_are_the_same_model(tmp_path, kind, options):
    model = tiny.save_model(tmp_path, kind, **options)
    apart = behaviour(start(tmp_path))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert behaviour(start(tmp_path)) == apart


def test_gemma_4s_layers_that_share_keys_may_still_have_their_tensors(tmp_path):
    tiny.save_model(tmp_path, "gemma4_text", **tiny.GEMMA4_SHARED)
    expected, names = behaviour(start(tmp_path)), ("k_proj", "v_proj", "k_norm")
    unused = {f"model.layers.4.self_attn.{name}.weight": torch.ones(3) for name in names}
    with_tensors(tmp_path, lambda tensors: tensors | unused)
    assert behaviour(start(tmp_path)) == expected


@pytest.mark.parametrize(
    ("kind", "options", "changes", "message"),
    [
        ("mixtral", tiny.MIXTRAL, {"num_experts_per_tok": 6}, "but there are only 5 experts"),
        ("mixtral", tiny.MIXTRAL, {"num_local_experts": 4}, r"gate.weight has shape \[5, 72\]"),
        ("gpt_oss", tiny.GPT_OSS, {"intermediate_size": 32}, "a part of .*experts.gate_up_proj"),
        ("qwen3_5_text", tiny.QWEN35, {"linear_num_key_heads": 3}, "does not divide the 4 heads"),
        ("qwen3_5_text", tiny.QWEN35, {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5_text", tiny.QWEN35, {"layer_types": ["linear_attention"] * 3}, "at least one"),
        ("gemma4_text", tiny.GEMMA4_SHARED, {"num_kv_shared_layers": 3}, "an earlier layer"),
        ("gemma4_text", tiny.GEMMA4_SHARED, {"vocab_size_per_layer_input": 9}, "are 403 tokens"),
        ("gemma4_text", tiny.GEMMA4_MOE, {"top_k_experts": None}, "top_k_experts is None"),
    ],
)
def test_a_config_that_cannot_be_right_is_refused_by_name(
    tmp_path, kind, options, changes, message
):
    tiny.save_model(tmp_path, kind, **options)
    tiny.edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(FatalError, match=message):
        start(tmp_path)


def test_another_clamp_than_the_published_one_runs_through_transformers(tmp_path):
    tiny.save_model(tmp_path, "gpt_oss", **tiny.GPT_OSS, swiglu_limit=3.0)
    assert family_of(tmp_path) is None
    assert start(tmp_path).backend == "transformers"
