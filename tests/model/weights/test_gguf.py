import gguf
import numpy as np
import pytest
import torch

from scripts.make_gguf import convert, quantise
from tests.support import tiny
from tests.support.engines import BACKENDS, Bench, native_model, random_prompts
from tests.support.gguf_files import conversion, rewritten, save_checkpoint
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.model_config import TextConfig
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.backends.quantised import BLOCK_TYPES, Blocks
from tokenloom_model.loading import load_model, open_weights


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"original_max_position_embeddings": 32}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)
GEMMA3 = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 9, "num_hidden_layers": 7}
FAMILIES = {
    "gpt2": ("gpt2", {"n_ctx": 256}),
    "llama": ("llama", {"rms_norm_eps": 0.01}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama3": ("llama", LLAMA3),
    "llama-linear": ("llama", rope("linear", factor=3.0)),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=8.0, beta_fast=4.0, **SHORT)),
    "qwen3": ("qwen3", {"head_dim": 20, "tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-scaled": (
        "gemma3_text",
        GEMMA3
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0},
    ),
    "smollm3": ("smollm3", tiny.SMOLLM3),
    "phi3-window": ("phi3", {"sliding_window": 9, "pad_token_id": 0}),
    "phi3-longrope": ("phi3", tiny.phi3(original=32) | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", tiny.MIXTRAL),
    "qwen3-moe": ("qwen3_moe", tiny.EXPERTS | {"norm_topk_prob": True}),
    "gpt-oss": ("gpt_oss", tiny.GPT_OSS),
    "qwen3.5": ("qwen3_5_text", tiny.QWEN35),
    "qwen3.5-moe": ("qwen3_5_moe_text", tiny.QWEN35_MOE),
    "gemma4-shared": ("gemma4_text", tiny.GEMMA4_SHARED),
    "gemma4-moe": ("gemma4_text", tiny.GEMMA4_MOE),
}
PROMPTS = random_prompts([1, 20, 70], tiny.VOCAB_SIZE)


@pytest.fixture(scope="module")
def families(tmp_path_factory, integration):
    """For each, the checkpoint's folder and its model in transformers."""
    folders = {name: tmp_path_factory.mktemp(name) for name in FAMILIES}
    models = {
        name: save_checkpoint(folders[name], model_type, **options)
        for name, (model_type, options) in FAMILIES.items()
    }
    halves = [conversion(folders["llama"], kind, name=kind) for kind in ("F16", "BF16")]
    convert([*map(conversion, folders.values()), *halves])
    return {name: (folders[name], models[name]) for name in FAMILIES}


def logits_of(path, backend="reference"):
    return torch.cat([logits for _, logits in Bench(path, backend).greedy(PROMPTS, 4)])


def identity(path):
    return load_model(path, open_backend("reference", 1)).identity


def matrices_given(path, monkeypatch):
    ops, given = open_backend("reference", 1), []
    prepare = ops.prepare_linear

    def spy(matrices, *others):
        given.extend(matrices)
        return prepare(matrices, *others)

    monkeypatch.setattr(ops, "prepare_linear", spy)
    native_model(path, ops)
    return given


@pytest.mark.parametrize("name", FAMILIES)
def test_a_converted_model_has_the_logits_of_its_checkpoint(name, families, caplog):
    folder, model = families[name]
    for backend in ("reference", BACKENDS[-1]):
        results = Bench(folder / "model.gguf", backend).greedy(PROMPTS, 8, step_tokens=29)
        for prompt, (tokens, logits) in zip(PROMPTS, results, strict=True):
            with torch.no_grad():
                expected = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
            torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    assert TextConfig(folder / "model.gguf").context_length == TextConfig(folder).context_length
    assert not caplog.text


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_16_bit_floats_have_the_values_that_llama_cpp_reads(kind, families, tmp_path):
    path = families["llama"][0] / f"{kind}.gguf"
    assert torch.equal(logits_of(path), logits_of(quantise(path, tmp_path / "wide.gguf", "F32")))
    assert not open_weights(path, open_backend("reference", 1), print).quantised


def with_every_matrix_as(kind, source, target):
    flags = [f"--{which}-type" for which in ("token-embedding", "output-tensor")]
    flags = [flags[0], kind, flags[1], kind, "--tensor-type", f"blk={kind}"]
    return quantise(source, target, "Q8_0", *flags)


def widened_by_llama_cpp(path):
    return quantise(path, path.with_name("wide.gguf"), "F32", "--allow-requantize")


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_blocks_reach_the_back_end_as_stored(kind, tiny_gguf, tmp_path, monkeypatch, caplog):
    path = with_every_matrix_as(kind, tiny_gguf.whole, tmp_path / "model.gguf")
    given = matrices_given(path, monkeypatch)
    assert {(type(matrix), matrix.type) for matrix in given} == {(Blocks, kind)}
    assert torch.equal(logits_of(path), logits_of(widened_by_llama_cpp(path)))
    weights = open_weights(path, open_backend("reference", 1), print)
    assert weights.quantised
    assert weights.stored_bytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
    assert not caplog.text


def test_other_types_are_widened_with_one_line_in_the_log(tiny_gguf, tmp_path, caplog):
    path = quantise(tiny_gguf.whole, tmp_path / "model.gguf", "Q2_K")
    logits = logits_of(path)
    (line,) = caplog.messages
    assert "tensors of Q2_K, Q3_K have no kernels, and are widened" in line
    assert torch.equal(logits, logits_of(widened_by_llama_cpp(path)))


def test_a_type_that_cannot_be_widened_is_refused_before_any_tensor_is_read(tiny_gguf, tmp_path):
    name = "output_norm.weight"
    tensors = [(name, np.ones(256, np.int32), None)]
    path = rewritten(tiny_gguf.whole, tmp_path / "model.gguf", without=[name], tensors=tensors)
    with pytest.raises(FatalError, match=f"tensor {name} is I32, which is not implemented"):
        open_weights(path, open_backend("reference", 1), print)


def test_a_split_model_is_the_same_model_and_a_quantised_one_is_not(tiny_gguf, tmp_path):
    assert torch.equal(logits_of(tiny_gguf.parts[0]), logits_of(tiny_gguf.whole))
    assert identity(tiny_gguf.parts[0]) == identity(tiny_gguf.whole)
    assert identity(quantise(tiny_gguf.whole, tmp_path / "q.gguf", "Q8_0")) != identity(
        tiny_gguf.whole
    )


def test_a_window_that_a_llama_file_states_is_kept(tiny_gguf, tmp_path):
    path = rewritten(tiny_gguf.whole, tmp_path / "a.gguf", {"llama.attention.sliding_window": 9})
    assert {layer.spec.window for layer in Bench(path).model.attention_layers} == {9}
