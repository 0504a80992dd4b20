"""What a checkpoint says is honoured or refused by name, from its folder to its logits."""

import json
import shutil

import pytest
import transformers

from tests.support import oracle, rows, tiny
from tests.support.engines import random_prompts
from tests.support.exporting import behaviour, export, start
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import class_defaults
from tokenloom.runtime.pooling_config import ENCODERS
from tokenloom_model.loading import FAMILIES


def leave_out(config, *names):
    return {name: value for name, value in config.items() if name not in names}


def assert_scores_as_transformers(model, reference, length):
    (prompt,) = random_prompts([length], tiny.VOCAB_SIZE)
    rows.drain(model.engine, row := rows.scored(prompt))
    expected = oracle.logprobs_after(reference, prompt, 1)[range(length - 1), prompt[1:]].tolist()
    assert [each.value for each in row.prompt_logprobs] == pytest.approx(expected, **oracle.CLOSE)


@pytest.mark.parametrize("model_type", ["qwen2", "phi"])  # Native, and through transformers.
@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
        {"type": "yarn", "factor": 4.0},
        {"type": "linear", "factor": 4.0},
    ],
)
def test_rotary_scaling_gives_a_longer_context_with_the_logits_of_transformers(
    tmp_path, model_type, scaling
):
    tiny.save_model(tmp_path, model_type, max_position_embeddings=32)
    tiny.edit_json(tmp_path / "config.json", rope_scaling=scaling)
    model = start(tmp_path)
    assert model.card.context_length == 128
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_scores_as_transformers(model, reference, 128)


def test_gemma_3_loads_with_its_vocabulary_and_context_left_to_the_class(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes["num_attention_heads"] = 2
    text = sizes | {"model_type": "gemma3_text", "num_key_value_heads": 1, "head_dim": 8}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    config = {"model_type": "gemma3", "text_config": text, "vision_config": vision}
    config |= {"mm_tokens_per_image": 4, "eos_token_id": [1, 106]}
    config |= {"rms_norm_eps": 0.5, "sliding_window": 2}  # Outside text_config, they mean nothing.
    (tmp_path / "config.json").write_text(stated := json.dumps(config))
    kind = transformers.AutoModelForCausalLM
    reference = kind.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).eval()
    reference.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(stated)
    tiny.byte_level_tokenizer().save(str(tmp_path / "tokenizer.json"))
    model = start(tmp_path, step_tokens=16, kv_cache_tokens=64)
    assert (model.card.vocab_size, model.card.context_length) == (262_208, 131_072)
    assert model.exact
    assert_scores_as_transformers(model, reference, 12)


def test_a_gemma_3_whose_scaling_transformers_reads_its_own_way_runs_there(tmp_path):
    tiny.save_model(tmp_path, "gemma3_text", **tiny.GEMMA3)
    tiny.edit_json(tmp_path / "config.json", rope_scaling={"type": "linear", "factor": 8.0})
    model = start(tmp_path)
    assert model.backend == "transformers"
    assert_scores_as_transformers(
        model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path), 40
    )
    with pytest.raises(FatalError, match="rope_scaling without rope_type"):
        export(tmp_path, tmp_path / "export")


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() - {"gpt2", "whisper", *ENCODERS}))
@pytest.mark.parametrize("stated", [{}, {"num_attention_heads": 64}])
def test_a_native_shape_left_to_the_class_is_that_of_transformers(tmp_path, model_type, stated):
    if "text_model_type" in class_defaults(model_type):
        stated = {"text_config": stated}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type} | stated))
    ours = FAMILIES[model_type].read_config(tmp_path)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    theirs = theirs.to_dict() | theirs.rope_parameters
    theirs.setdefault("hidden_size_per_layer_input", 0)
    for name in ("vocab_size", *FAMILIES[model_type].defaults):
        assert ours.values[name] == theirs[name], name
    spec = ours.attention(head_dim=2)
    assert spec.heads == theirs["num_attention_heads"]
    assert spec.kv_heads == theirs["num_key_value_heads"]


def test_leaving_values_to_the_class_changes_neither_bits_nor_fingerprint(tmp_path):
    tiny.save_model(tmp_path, vocab_size=32_000, max_position_embeddings=2048)
    stated, path = behaviour(start(tmp_path)), tmp_path / "config.json"
    config = leave_out(json.loads(path.read_text()), "vocab_size", "max_position_embeddings")
    path.write_text(json.dumps(config))
    assert behaviour(start(tmp_path)) == stated


def test_gpt2_takes_its_sizes_under_the_usual_names_too(tmp_path):
    reference, path = tiny.save_model(tmp_path, "gpt2"), tmp_path / "config.json"
    config = leave_out(json.loads(path.read_text()), "n_head")
    path.write_text(json.dumps(config | {"num_attention_heads": 6}))
    assert_scores_as_transformers(start(tmp_path), reference, 12)


def test_an_export_keeps_the_files_that_add_tokens_and_a_template(tmp_path):
    tiny.save_model(source := tmp_path / "source")
    (source / "added_tokens.json").write_text('{"<tool>": 400}')
    (source / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    expected = read_card(source)
    exported = export(source, tmp_path / "export")
    shutil.rmtree(source)
    assert read_card(exported) == expected
