"""Quantised experts score a prompt as transformers does with the widened weights."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from scripts.make_gguf import convert
from tests.model.weights.quantised.test_models import assert_scores_as, load
from tests.support import quantised_checkpoints as packers
from tests.support import tiny
from tests.support.gguf_files import conversion, save_checkpoint
from tests.support.quantised_checkpoints import FORMATS, WEIGHTS, edit_tensors, save_quantised
from tokenloom.runtime.errors import FatalError

# Every expert is used, since a rounding could otherwise tip a token from one to another.
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128}
QWEN35 = tiny.QWEN35_MOE | EXPERTS | {"linear_value_head_dim": 32, "head_dim": 32}
QWEN35 |= {"shared_expert_intermediate_size": 64, "num_hidden_layers": 2}
QWEN35["layer_types"] = ["linear_attention", "full_attention"]
GEMMA4 = tiny.GEMMA4_MOE | {"top_k_experts": 6, "num_hidden_layers": 1}
GEMMA4["layer_types"] = ["full_attention"]


def pack_experts(model, pack):
    """Widens them in the model, and yields the name and tensors of each expert's projections."""
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            for n, (up, down) in enumerate(zip(module.gate_up_proj, module.down_proj, strict=True)):
                for of, weight in zip(
                    ("gate", "up", "down"), (*up.data.chunk(2), down.data), strict=True
                ):
                    stored, widened = pack(weight)
                    weight.copy_(widened)
                    yield f"{name}.{n}.{of}_proj", stored


@pytest.mark.parametrize(
    ("model_type", "options", "name"),
    [
        ("qwen3_moe", EXPERTS, "awq"),
        ("qwen3_5_moe_text", QWEN35, "gptq-act-order"),
        ("qwen3_5_moe_text", QWEN35, "fp8-block"),
        ("gemma4_text", GEMMA4, "w4"),
    ],
)
def test_experts_that_are_each_a_quantised_module(tmp_path, model_type, options, name):
    floats = dict.fromkeys(("router.proj", "shared_expert_gate", "in_proj_a", "in_proj_b"))
    model = save_quantised(tmp_path, name, model_type, floats, **options)
    changes = {key: None for key in load_file(tmp_path / WEIGHTS) if ".experts." in key}
    for module, stored in pack_experts(model, FORMATS[name].pack):
        changes |= {f"{module}.{part}": tensor for part, tensor in stored.items()}
    edit_tensors(tmp_path, changes)
    assert_scores_as(model, tmp_path)


def test_fp8_experts_in_one_tensor(tmp_path):
    model = save_quantised(tmp_path, "fp8-block", "qwen3_moe", num_hidden_layers=1, **EXPERTS)
    changes = {key: None for key in load_file(tmp_path / WEIGHTS) if ".experts." in key}
    packed = [stored for _, stored in pack_experts(model, FORMATS["fp8-block"].pack)]
    for part, ending in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
        gate, up, down = (torch.stack([each[part] for each in packed[n::3]]) for n in range(3))
        changes[f"model.layers.0.mlp.experts.gate_up_proj{ending}"] = torch.cat([gate, up], 1)
        changes[f"model.layers.0.mlp.experts.down_proj{ending}"] = down
    edit_tensors(tmp_path, changes)
    assert_scores_as(model, tmp_path)


@pytest.fixture
def gpt_oss(tmp_path):
    """As published: only the experts are MXFP4. transformers' own reader widens them."""
    options = tiny.GPT_OSS | packers.SIZES | {"num_experts_per_tok": 5}
    model, changes = save_checkpoint(tmp_path, "gpt_oss", noise=0.05, **options), {}
    for name, weights in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            packed = [packers.pack_fp4(weight.T.contiguous(), 32)[0] for weight in weights.data]
            blocks = torch.stack([each["weight_packed"] for each in packed]).unflatten(2, (-1, 16))
            scales = torch.stack([each["weight_scale"] for each in packed])
            weights.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(tmp_path, changes)
    kept = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    options = {"modules_to_not_convert": kept, "quant_method": "mxfp4"}
    tiny.edit_json(tmp_path / "config.json", quantization_config=options)
    return model


def test_gpt_oss_in_mxfp4(tmp_path, gpt_oss):
    assert_scores_as(gpt_oss, tmp_path)
    assert load(tmp_path).precision == "stored"


def test_mxfp4_experts_whose_config_does_not_say_so(tmp_path, gpt_oss):
    tiny.edit_json(tmp_path / "config.json", quantization_config=None)
    with pytest.raises(FatalError, match=r"_blocks.* is quantised, .* no quantization_config"):
        load(tmp_path)


@pytest.mark.integration
def test_gpt_oss_in_mxfp4_through_llama_cpps_converter(tmp_path, gpt_oss):
    convert([conversion(tmp_path)])
    assert_scores_as(gpt_oss, tmp_path / "model.gguf")
    assert load(tmp_path / "model.gguf").precision == "stored"
