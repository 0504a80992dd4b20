import json
import runpy
from pathlib import Path

import pytest
import transformers

from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import CLASS_DEFAULTS, TextConfig

ORIGINAL = "original_max_position_embeddings"


def read(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return TextConfig(folder)


def test_the_table_of_class_defaults_is_that_of_the_installed_transformers():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/class_defaults.py"))
    assert json.loads(CLASS_DEFAULTS.read_text()) == script["table"]()


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "head_dim": 128}},
        {"model_type": "gemma3", "text_config": {"vocab_size": 99}},
        {"model_type": "gemma3", "text_config": {"rope_scaling": {"type": "linear", "factor": 8}}},
        {"model_type": "gemma3"},
        {"model_type": "got_ocr2"},
        {"model_type": "got_ocr2", "text_config": {"hidden_size": 64}},
        {"model_type": "gpt2", "n_positions": 77},
        {"model_type": "gptj"},
        {"model_type": "gpt_oss"},
        {"model_type": "opt"},
        {"model_type": "qwen3"},
    ],
)
def test_values_left_to_the_class_are_those_that_transformers_fills_in(tmp_path, config):
    ours = read(tmp_path, **config)
    theirs = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    assert ours.vocab_size == theirs.vocab_size
    assert ours.context_length == theirs.max_position_embeddings


def test_limits_left_to_the_class_still_end_the_context(tmp_path):
    assert read(tmp_path, model_type="llama4", text_config={}).context_length == 8192
    rope = {"type": "yarn", "long_factor": [2.0], "short_factor": [1.0]}
    long = {"max_position_embeddings": 131072, "rope_scaling": rope}
    assert read(tmp_path, model_type="phi4_multimodal", **long).context_length == 4096
    assert read(tmp_path, model_type="phi3", **long).context_length == 131072  # It is native.


def test_a_value_that_neither_the_file_nor_a_known_class_gives_is_named(tmp_path):
    with pytest.raises(FatalError, match="has no vocab_size"):
        _ = read(tmp_path, model_type="unheard_of").vocab_size


@pytest.mark.parametrize(
    ("positions", "rope", "context"),
    [
        (32768, {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),  # Qwen2.5's recipe.
        (40960, {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 131072),  # Qwen3's.
        (163840, {"type": "yarn", "factor": 40, ORIGINAL: 4096}, 163840),  # DeepSeek-V3.
        (1000, {"type": "yarn", "factor": 2.5}, 2500),
        (4000, {"type": "yarn", ORIGINAL: 1000}, 4000),
        (8192, {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}, 8192),
        (1000, {"full_attention": {"rope_type": "yarn", "factor": 4}, "other": None}, 4000),
        (4096, {"type": "linear", "factor": 4.0}, 16384),
        (16384, {"type": "linear", "factor": 4.0, ORIGINAL: 4096}, 16384),
        (4096, {"type": "linear", "factor": 0.5}, 4096),
        (4096, {"type": "dynamic", "factor": 2.0}, 4096),
        (131072, {"rope_type": "llama3", "factor": 32.0, ORIGINAL: 8192}, 131072),  # Llama 3.2.
        (4096, {"type": "yarn", "factor": "4"}, 4096),
    ],
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_the_context_is_as_long_as_its_rotary_scaling_reaches(
    tmp_path, key, positions, rope, context
):
    config = {"model_type": "qwen2", "max_position_embeddings": positions, key: rope}
    assert read(tmp_path, **config).context_length == context


def test_rotary_scaling_does_not_lengthen_learned_positions(tmp_path):
    config = read(tmp_path, model_type="opt", rope_scaling={"type": "yarn", "factor": 4})
    assert config.context_length == 2048


def test_weights_under_another_name_are_refused_by_name(tmp_path):
    with pytest.raises(FatalError, match="transformers_weights is 'tuned"):
        read(tmp_path, model_type="llama", transformers_weights="tuned.safetensors")
