"""A quantised checkpoint scores a prompt as transformers does with the widened weights."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import oracle, rows, tiny
from tests.support import quantised_checkpoints as packers
from tests.support.engines import random_prompts
from tests.support.exporting import start
from tests.support.quantised_checkpoints import FORMATS, WEIGHTS, edit_tensors, save_quantised

(PROMPT,) = random_prompts([48], tiny.VOCAB_SIZE)
QUERIES = "model.layers.0.self_attn.q_proj"
# `auto` may round each layer's inputs to 8 bits.
TOLERANCES = {"float32": oracle.CLOSE, "auto": {"abs": 0.08}}


def assert_scores_as(reference, folder, precisions=tuple(TOLERANCES)):
    expected = oracle.logprobs_after(reference, PROMPT, 1)[range(len(PROMPT) - 1), PROMPT[1:]]
    for precision in precisions:
        rows.drain(load(folder, precision).engine, row := rows.scored(PROMPT))
        got = [each.value for each in row.prompt_logprobs]
        assert got == pytest.approx(expected.tolist(), **TOLERANCES[precision]), precision


def load(folder, precision="auto"):
    return start(folder, precision, step_tokens=64, kv_cache_tokens=256)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_scores_as_its_widened_weights(tmp_path, name):
    assert_scores_as(save_quantised(tmp_path, name), tmp_path)


@pytest.mark.parametrize("precision", TOLERANCES)
def test_the_tolerances_tell_zeros_that_are_off_by_one(tmp_path, precision):
    wrong = packers.Format(FORMATS["gptq-v2"].options, packers.gptq(4, 32, symmetric=False).pack)
    with pytest.raises(AssertionError, match=precision):
        assert_scores_as(save_quantised(tmp_path, wrong), tmp_path, [precision])


@pytest.mark.parametrize(
    ("model_type", "name", "options"),
    [
        ("gpt2", "gptq-act-order", {}),  # Its floats are stored transposed, and its codes are not.
        ("qwen2", "awq", {}),  # Biases.
        ("qwen3", "fp8-block", {"head_dim": 32, "tie_word_embeddings": True}),
        ("phi3", "w4-act-order", {"pad_token_id": 0}),  # Fused projections.
        ("gemma3_text", "w4", tiny.GEMMA3),
    ],
)
def test_other_families_score_as_their_widened_weights(tmp_path, model_type, name, options):
    assert_scores_as(save_quantised(tmp_path, name, model_type, **options), tmp_path)


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "w4", "fp8-block"])
def test_ignored_modules_stay_floats_even_within_a_stacked_layer(tmp_path, name):
    ignored = dict.fromkeys(["0.self_attn.k_proj", "0.mlp.gate_proj", "1.mlp.down_proj"])
    assert_scores_as(save_quantised(tmp_path, name, packers=ignored), tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_and_the_head_may_be_quantised(tmp_path, tied):
    options, pack = FORMATS["w4"]
    table = FORMATS["w8"].options["config_groups"]["group_0"] | {"targets": ["Embedding"]}
    options = options | {"config_groups": options["config_groups"] | {"group_1": table}}
    own = {"embed_tokens": FORMATS["w8"].pack, "lm_head": None if tied else pack}
    kind = packers.Format(options, pack)
    assert_scores_as(
        save_quantised(tmp_path, kind, packers=own, tie_word_embeddings=tied), tmp_path
    )


def test_a_target_by_name_wins_over_a_pattern_and_that_over_a_class(tmp_path):
    groups = {
        name: FORMATS[name].options["config_groups"]["group_0"] | {"targets": [target]}
        for name, target in [("w4", "Linear"), ("w8", "re:.*[qv]_proj$"), ("mxfp4", QUERIES)]
    }
    options = FORMATS["w4"].options | {"format": "mixed-precision", "config_groups": groups}
    own = {QUERIES: FORMATS["mxfp4"].pack} | dict.fromkeys(["q_proj", "v_proj"], FORMATS["w8"].pack)
    kind = packers.Format(options, FORMATS["w4"].pack)
    assert_scores_as(save_quantised(tmp_path, kind, packers=own), tmp_path)


def test_the_first_dynamic_pattern_that_matches_sets_a_modules_options(tmp_path):
    dynamic = {"-:.*o_proj": {}, r"+:.*0\.mlp\.up": {"bits": 8}, ".*up_proj": {"group_size": 32}}
    own = {"o_proj": None, "0.mlp.up_proj": packers.gptq(8, 128).pack}
    own["up_proj"] = packers.gptq(4, 32).pack
    kind = packers.Format(FORMATS["gptq"].options | {"dynamic": dynamic}, FORMATS["gptq"].pack)
    assert_scores_as(save_quantised(tmp_path, kind, packers=own), tmp_path)


@pytest.mark.parametrize(
    ("name", "file", "options"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 128}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_options_may_be_in_the_file_of_an_early_release(tmp_path, name, file, options):
    reference = save_quantised(tmp_path, name)
    tiny.edit_json(tmp_path / "config.json", quantization_config=None)
    (tmp_path / file).write_text(json.dumps(options))
    assert_scores_as(reference, tmp_path)


def test_scales_for_activations_and_the_cache_and_a_bias_of_zeros_are_passed_over(tmp_path):
    reference = save_quantised(tmp_path, "fp8-tensor")
    scales = [f"{QUERIES}.input_scale", "model.layers.0.self_attn.k_scale"]
    edit_tensors(tmp_path, dict.fromkeys(scales, torch.tensor(0.5)))
    edit_tensors(tmp_path, {f"{QUERIES}.bias": torch.zeros(128)})
    assert_scores_as(reference, tmp_path)


def test_a_modules_tensors_may_be_in_different_shards(tmp_path):
    reference = save_quantised(tmp_path, "gptq-act-order")
    fingerprint, tensors = load(tmp_path).fingerprint, load_file(tmp_path / WEIGHTS)
    files = {key: f"model-{at % 2}.safetensors" for at, key in enumerate(sorted(tensors))}
    for file in set(files.values()):
        packers.write_tensors(
            tmp_path, {k: v for k, v in tensors.items() if files[k] == file}, file
        )
    (tmp_path / WEIGHTS).unlink()
    (tmp_path / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": files}))
    assert_scores_as(reference, tmp_path)
    assert load(tmp_path).fingerprint == fingerprint


def test_the_fingerprint_follows_each_tensor_and_how_it_is_read(tmp_path):
    save_quantised(tmp_path, "gptq-act-order")
    seen = [load(tmp_path).fingerprint]
    for part in ("qweight", "qzeros", "scales", "g_idx"):
        edit_tensors(tmp_path, {f"{QUERIES}.{part}": lambda tensor: tensor.roll(1)})
        seen.append(load(tmp_path).fingerprint)
    options = FORMATS["gptq-act-order"].options | {"checkpoint_format": "gptq_v2"}
    tiny.edit_json(tmp_path / "config.json", quantization_config=options)
    assert len({*seen, load(tmp_path).fingerprint}) == 6
