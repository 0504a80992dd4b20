"""LoRA adapters in a worker, against PEFT."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import encoders, hub, oracle, tiny
from tests.support.adapters import save_adapter
from tests.support.engines import BACKENDS, NATIVE, random_prompts
from tests.support.exporting import export, start
from tests.support.interpreter import interpreted
from tests.support.quantised_checkpoints import FORMATS, save_quantised
from tests.support.rows import adapted, answer, beams, drain, greedy, sampled, scored
from tokenloom.runtime.adapters import plain_name, template_of
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource, fetch, fetch_adapter
from tokenloom_model.backends.ops import StepLimits
from tokenloom_model.cache.pool import BlockPool
from tokenloom_model.engine import Engine
from tokenloom_model.loading import load_model
from tokenloom_model.scheduling.scheduler import Scheduler
from tokenloom_model.weights.adapters import Adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about base models.
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
FAMILIES = {
    "llama": ({"mlp_bias": True}, "all-linear"),
    "gpt2": ({}, "all-linear"),
    "phi3": (tiny.phi3(), "all-linear"),
    "gemma3_text": (tiny.GEMMA3, "all-linear"),
    "gemma4_text": (tiny.GEMMA4_SHARED, "all-linear"),
    "qwen3_5_text": (tiny.QWEN35, "all-linear"),
    "qwen3_moe": (tiny.EXPERTS, ATTENTION),
}
VARIED = [
    {},
    {"r": 16, "use_rslora": True, "dtype": torch.bfloat16, "target_modules": ["v_proj", "up_proj"]},
    {"rank_pattern": {"q_proj": 35, "^model.layers.1.mlp.down_proj": 1}, "dtype": torch.float16}
    | {"alpha_pattern": {r"0\.self_attn\.o_proj": 20, "gate_proj": 0.5}},
]
PROMPTS = random_prompts([29, 3, 17, 40], tiny.VOCAB_SIZE)


def assert_as_peft(engine, references, prompt=PROMPTS[0], **close):
    """All in one batch. `references` begins with the base model."""
    rows = [adapted(place, scored(prompt, new_tokens=2)) for place in range(len(references))]
    drain(engine, *rows)
    found = [[each.value for each in row.prompt_logprobs] for row in rows]
    for values, reference in zip(found, references, strict=True):
        expected = oracle.logprobs_after(reference, prompt, 1)[range(len(values)), prompt[1:]]
        assert values == pytest.approx(expected.tolist(), **close or oracle.CLOSE)
    assert all(values != pytest.approx(found[0], abs=0.05) for values in found[1:])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """The base's folder, the adapters' by name, and all their specifications."""
    folder = tmp_path_factory.mktemp("llama")
    model = tiny.save_model(folder / "base")
    folders = {f"a{n}": folder / f"a{n}" for n in range(len(VARIED))}
    references = [
        save_adapter(own, model, seed, base=folder / "base", **VARIED[seed])
        for seed, own in enumerate(folders.values())
    ]
    return folder / "base", folders, [model, *references]


@pytest.mark.parametrize("backend", BACKENDS)
def test_ranks_alphas_and_types_by_module_agree_with_peft(llama, backend):
    base, folders, references = llama
    assert_as_peft(start(base, adapters=folders, backend=backend).engine, references)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_agrees_with_peft_while_reading_and_decoding(tmp_path, family):
    options, targets = FAMILIES[family]
    model = tiny.save_model(tmp_path / "base", family, **options)
    reference = save_adapter(tmp_path / "a", model, target_modules=targets)
    engine = start(tmp_path / "base", adapters={"a": tmp_path / "a"}).engine
    assert_as_peft(engine, [model, reference], PROMPTS[2])
    drain(engine, greedy(PROMPTS[1], 9), row := adapted(1, greedy(PROMPTS[2], 6)))
    tokens = row.sequences[0].tokens
    assert tokens[17:] == oracle.logprobs_after(reference, tokens, 17).argmax(1).tolist()


@pytest.mark.parametrize("kind", list(FORMATS)[::4])
def test_a_quantised_base_agrees_with_peft(tmp_path, kind):
    model = save_quantised(tmp_path / "base", kind)
    reference = save_adapter(tmp_path / "a", model, noise=0.05)
    for precision, tolerance in (("float32", 1e-3), ("auto", 0.25)):  # The latter rounds inputs.
        engine = start(tmp_path / "base", precision, adapters={"a": tmp_path / "a"}).engine
        assert_as_peft(engine, [model, reference], abs=tolerance)


def test_a_gguf_base_takes_the_adapter_of_its_checkpoint(tiny_gguf, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_gguf.folder)
    reference = save_adapter(tmp_path, model, noise=0.05)
    prompt = [token % model.config.vocab_size for token in PROMPTS[0]]
    assert_as_peft(
        start(tiny_gguf.whole, adapters={"a": tmp_path}).engine, [model, reference], prompt
    )


def work(places):
    def kinds(prompt):
        return greedy(prompt, 7), sampled(prompt, 7, temperature=1.0, seed=1), beams(prompt, 5, 2)

    return [adapted(place, row) for place in places for p in PROMPTS for row in kinds(p)]


def answers(model, rows):
    events = drain(model.engine, *rows)
    return [answer(events, row) for row in rows]


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_no_bit_depends_on_the_batch_the_kernels_or_the_other_adapters(llama, precision):
    base, folders, _ = llama
    alone = answers(start(base, precision), work([0]))
    for name, folder in folders.items():
        model = start(base, precision, adapters={name: folder}, speculation="off")
        alone += [answers(model, [row])[0] for row in work([1])]
    for backend in NATIVE:
        model = start(base, precision, adapters=folders, backend=backend, max_sequences=64)
        assert answers(model, work(range(4))) == alone


@pytest.mark.triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
def test_the_gpus_kernels_agree_with_peft_and_are_exact(tmp_path, precision, tolerance):
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1, "mlp_bias": True}
    model = tiny.save_model(tmp_path / "base", **sizes)
    references = [save_adapter(tmp_path / str(n), model, n, **VARIED[n]) for n in (1, 2)]

    def engine(*names):
        adapters = [Adapter(tmp_path / name) for name in names]
        loaded = load_model(tmp_path / "base", interpreted(precision), adapters=adapters)
        return Engine(Scheduler(BlockPool(8), 32, 4), loaded.new_runner(8, StepLimits(32, 4, 64)))

    def read(engine, *places):
        drain(engine, *(rows := [adapted(place, scored(PROMPTS[0][:7])) for place in places]))
        return [row.prompt_logprobs for row in rows]

    assert_as_peft(both := engine("1", "2"), [model, *references], PROMPTS[0][:7], abs=tolerance)
    assert read(both, 2, 0, 1)[1:] == [*read(engine(), 0), *read(engine("1"), 1)]


def test_each_adapter_has_a_fingerprint_and_the_base_keeps_its_own(llama, tmp_path):
    base, folders, _ = llama
    shutil.copytree(folders["a0"], tmp_path, dirs_exist_ok=True)
    model = start(base, adapters=folders | {"copy": tmp_path})
    assert model.fingerprint == start(base).fingerprint
    assert len({model.fingerprint, *model.adapters.values()}) == 4
    assert model.adapters["copy"] == model.adapters["a0"]
    tiny.edit_json(tmp_path / "adapter_config.json", lora_alpha=8)
    assert start(base, adapters={"a": tmp_path}).adapters["a"] != model.adapters["a0"]


@pytest.fixture
def assets(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.mark.parametrize("beside", [[], ["config.json"], ["*"]])
def test_an_adapters_folder_is_a_model_alone_or_beside_its_base(llama, tmp_path, assets, beside):
    base, folders, _ = llama
    shutil.copytree(folders["a0"], folder := tmp_path / "tuned")
    for path in (path for pattern in beside for path in base.glob(pattern)):
        shutil.copy(path, folder)
    for weights in (False, True):
        model = start(fetch(ModelSource.parse(str(folder)), weights))
        assert model.fingerprint == start(base, adapters=folders).adapters["a0"]
        assert model.adapter_places[""] == 1


def test_a_template_saved_with_an_adapter_is_used_alone_and_refused_beside_another(
    llama, tmp_path, assets
):
    base, folders, _ = llama
    shutil.copytree(folders["a0"], folder := tmp_path / "tuned")
    (template := folder / "chat_template.jinja").write_text("{{ messages }}")
    assert (fetch(ModelSource.parse(str(folder)), True) / template.name).samefile(template)
    with pytest.raises(FatalError, match="another chat template"):
        start(base, adapters={"a": folder})
    assert start(base, adapters={"a": folder}, chat_template=template).adapters


@pytest.mark.integration
def test_an_adapter_comes_from_the_hub_and_then_from_its_cache(llama, tmp_path, monkeypatch):
    base, folders, _ = llama
    source, expected = ModelSource.parse(hub.REPOSITORY), start(base, adapters=folders).adapters
    with hub.serving(folders["a0"]) as server:
        hub.use_in_this_process(server, tmp_path, monkeypatch)
        for server.down in (False, True):
            assert (
                start(base, adapters={"a": fetch_adapter(source)}).adapters["a"] == expected["a0"]
            )
            assert start(fetch(source, True)).fingerprint == expected["a0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "use_dora is True, and DoRA"),
        ({"modules_to_save": ["lm_head"]}, r"modules_to_save is \['lm_head'\]"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "'pissa', and an adapter that changes its base"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
        ({"target_modules": ["lm_head"]}, "changes lm_head, which cannot be adapted"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(llama, tmp_path, options, message):
    save_adapter(tmp_path, llama[2][0], **options)
    with pytest.raises(FatalError, match=message):
        start(llama[0], adapters={"a": tmp_path})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "'IA3', and only LORA"),
        ({"a_later_variant": {"on": 1}}, "a_later_variant"),
        ({"r": 6}, "gives another rank"),
        ({"r": "5"}, "r is '5', but needs positive integers"),
        ({"rank_pattern": {"(": 2}}, "bad pattern"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(llama, tmp_path, changes, message):
    shutil.copytree(llama[1]["a0"], tmp_path, dirs_exist_ok=True)
    tiny.edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(FatalError, match=message):
        start(llama[0], adapters={"a": tmp_path})


@pytest.mark.parametrize("other", [{"seed": 1}, {"hidden_size": 48}, {"num_hidden_layers": 1}])
@pytest.mark.parametrize("at_hand", [True, False])
def test_an_adapter_of_another_base_is_refused(llama, tmp_path, other, at_hand):
    folder = tmp_path / "models--org--other/snapshots/0"
    tiny.save_model(folder, **other)
    shutil.copytree(llama[1]["a0"], adapter := tmp_path / "a")
    if not at_hand:
        tiny.edit_json(adapter / "adapter_config.json", base_model_name_or_path="org/tiny")
    with pytest.raises(FatalError, match="another base model"):
        start(folder, adapters={"a": adapter})


def test_without_a_name_another_base_shows_in_the_shapes(llama, tmp_path):
    save_adapter(tmp_path / "a", llama[2][0])
    for n, other in enumerate([{"hidden_size": 48}, {"num_hidden_layers": 1}]):
        tiny.save_model(tmp_path / str(n), **other)
        with pytest.raises(FatalError, match="another base model"):
            start(tmp_path / str(n), adapters={"a": tmp_path / "a"})


def test_a_quantised_copy_has_its_originals_name(llama, tmp_path):
    shutil.copytree(llama[0], folder := tmp_path / "models--them--Tiny-GPTQ-Int4/snapshots/0")
    save_adapter(tmp_path / "a", llama[2][0], base="us/tiny-unsloth-bnb-4bit")
    assert start(folder, adapters={"a": tmp_path / "a"}).adapters


@pytest.mark.parametrize(
    ("copy", "original", "same"),
    [
        ("a/Qwen_Qwen3-8B-GGUF", "Qwen/Qwen3-8B", True),
        ("a/meta-llama_Llama-3.2-1B-i1-GGUF", "meta-llama/Llama-3.2-1B", True),
        ("google/gemma-3-4b-it-qat-q4_0-gguf", "google/gemma-3-4b-it", True),
        ("a/Meta-Llama-3.1-8B-quantized.w4a16", "meta-llama/Llama-3.1-8B", True),
        ("a/Qwen3-8B-Base-AWQ", "Qwen/Qwen3-8B", False),
    ],
)
def test_names_are_compared_without_their_owners_and_formats(copy, original, same):
    assert (plain_name(copy) == plain_name(original)) == same


def test_a_tokenizer_with_no_template_leaves_the_bases(llama, tmp_path, assets):
    shutil.copytree(llama[0], base := tmp_path / "base")
    (base / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    save_adapter(folder := tmp_path / "tuned", llama[2][0], base=base)
    shutil.copy(base / "tokenizer.json", folder)
    (folder / "tokenizer_config.json").write_text("{}")
    model = fetch(ModelSource.parse(str(folder)), True)
    assert template_of(model) == template_of(base)
    with pytest.raises(FatalError, match="adapters do not stack"):
        start(model, adapters=llama[1])


def test_damaged_pickled_and_partial_adapters_never_leave_the_base_to_answer(llama, tmp_path):
    shutil.copytree(llama[0], tmp_path, dirs_exist_ok=True)
    shutil.copytree(llama[1]["a0"], tmp_path, dirs_exist_ok=True)
    with pytest.raises(FatalError, match="cannot be exported"):
        export(tmp_path, tmp_path / "export")
    path = tmp_path / "adapter_model.safetensors"
    tensors = {k: v.clone() for k, v in load_file(path).items()}
    name = min(tensors)
    for damage, message in [({name: tensors[name] / 0}, "not finite"), ({}, "missing")]:
        save_file({k: v for k, v in tensors.items() if k != name} | damage, path)
        with pytest.raises(FatalError, match=message):
            start(tmp_path)
    path.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(FatalError, match="pickled"):
        start(tmp_path)
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(FatalError, match=r"adapter_config\.json"):
        start(tmp_path)


def test_only_native_text_models_take_adapters(llama, tmp_path):
    tiny.save_model(tmp_path / "phi", "phi")
    encoders.save_embedder(tmp_path / "bert")
    for name in ("phi", "bert"):
        with pytest.raises(FatalError, match="only on the native models that generate text"):
            start(tmp_path / name, adapters=llama[1])
