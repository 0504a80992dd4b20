"""What a worker makes of --precision and --kv-precision, for floats and for quantised weights."""

import pytest
import torch

from scripts.make_gguf import quantise
from tests.support import tiny
from tests.support.exporting import behaviour, export, start
from tests.support.quantised_checkpoints import save_quantised
from tests.support.rows import answer, drain, greedy
from tokenloom.runtime.errors import FatalError
from tokenloom_model import loading
from tokenloom_model.backends.cpu import layers
from tokenloom_model.backends.cpu.ops import CpuOps
from tokenloom_model.backends.devices import open_backend
from tokenloom_model.cache.pool import BLOCK_SIZE
from tokenloom_model.drafting import SmallModel
from tokenloom_model.loading import load_model


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("floats")
    model = tiny.save_model(folder, noise=0.05, hidden_size=384, intermediate_size=512)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def awq(tmp_path_factory):
    save_quantised(folder := tmp_path_factory.mktemp("awq"), "awq")
    return folder


@pytest.fixture
def cache_types(monkeypatch):
    made, new_cache = [], CpuOps.new_cache
    monkeypatch.setattr(CpuOps, "new_cache", lambda *a: made.append(new_cache(*a)) or made[-1])
    return lambda: made[-1].dtype


@pytest.mark.parametrize(
    ("model", "asked", "precision", "cache"),
    [
        ("floats", "auto", "float32", "float32"),
        ("floats", "int8", "int8", "float32"),
        ("floats", "int4", "int4", "float16"),
        ("awq", "auto", "stored", "float16"),
        ("awq", "float32", "float32", "float32"),
    ],
)
def test_the_cache_is_16_bit_by_default_only_for_4_bit_and_stored_weights(
    request, cache_types, model, asked, precision, cache
):
    folder = request.getfixturevalue(model)
    default = start(folder, asked)
    assert (default.precision, cache_types()) == (precision, getattr(torch, cache))
    for each in ("float32", "float16"):
        chosen = start(folder, asked, kv_precision=each)
        assert cache_types() == getattr(torch, each)
        assert (chosen.fingerprint == default.fingerprint) == (each == cache)


def test_an_int4_export_is_its_source_with_either_cache(floats, tmp_path):
    exported, settings = export(floats, tmp_path / "m", "int4"), {"kv_precision": "float32"}
    assert behaviour(start(exported, **settings)) == behaviour(start(floats, "int4", **settings))


def test_the_reference_widens_quantised_weights_and_has_no_16_bit_cache(awq):
    assert start(awq, backend="reference").precision == "float32"
    with pytest.raises(FatalError, match="--kv-precision float16 needs the native CPU kernels"):
        start(awq, backend="reference", kv_precision="float16")


def test_a_quantised_model_is_not_exported(awq, tiny_gguf, tmp_path):
    for model in (awq, tiny_gguf.whole):
        with pytest.raises(FatalError, match="cannot be exported: a GGUF file or a quantised"):
            export(model, tmp_path / "export")


def test_quantised_weights_need_their_own_size_unless_they_are_widened(
    tiny_gguf, tmp_path, monkeypatch
):
    path = quantise(tiny_gguf.whole, tmp_path / "model.gguf", "Q4_K_M")
    monkeypatch.setattr(CpuOps, "available_memory", lambda self: 2 * path.stat().st_size)
    assert start(path).precision == "stored"
    with pytest.raises(FatalError, match="MiB in float32 and only"):
        start(path, "float32")


def test_a_quantised_draft_model_is_not_widened(tiny_gguf, tmp_path, monkeypatch):
    path = quantise(tiny_gguf.whole, tmp_path / "model.gguf", "Q8_0")
    widened = []
    monkeypatch.setattr(layers, "dense", lambda each: widened.append(type(each)) or each)
    drafting = start(tiny_gguf.whole, draft_model=str(path))
    assert set(widened) == {torch.Tensor}
    assert behaviour(drafting) == behaviour(start(tiny_gguf.whole))


def test_a_quantised_draft_model_is_counted_at_its_own_size(tiny_gguf, tmp_path, monkeypatch):
    path = quantise(tiny_gguf.whole, tmp_path / "model.gguf", "Q4_0")
    alone = load_model(path, open_backend("auto", 1, "stored")).weight_bytes
    for precision in ("float32", "stored"):
        served = load_model(tiny_gguf.whole, ops := open_backend("auto", 1, precision))
        monkeypatch.setattr(ops, "available_memory", lambda: 2 * path.stat().st_size)
        assert SmallModel(path, ops, lambda *_: None).model.weight_bytes == alone
        assert served.weight_bytes > 2 * alone


def test_int4_counts_the_floats_that_it_holds_until_they_are_rounded(floats, tmp_path, monkeypatch):
    exported = export(floats, tmp_path / "m")
    size = (floats / "model.safetensors").stat().st_size
    monkeypatch.setattr(CpuOps, "available_memory", lambda self: size)
    assert start(floats, "int4").precision == "int4"
    with pytest.raises(FatalError, match="MiB in int4 and only"):
        export(exported, tmp_path / "again", "int4")


def test_int4_counts_the_copies_of_experts_that_are_stored_transposed(tmp_path, monkeypatch):
    tiny.save_model(tmp_path, "gpt_oss", **tiny.GPT_OSS | {"intermediate_size": 512})
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(CpuOps, "available_memory", lambda self: size // 2)
    assert load_model(tmp_path, open_backend("auto", 1, "int8")).weight_bytes < size // 2
    with pytest.raises(FatalError, match="MiB in int4 and only"):
        load_model(tmp_path, open_backend("auto", 1, "int4"))


def test_an_exported_draft_is_held_to_the_precision_that_a_quantised_model_runs_in(
    awq, floats, tmp_path
):
    with pytest.raises(FatalError, match="the worker's precision, stored, and the export"):
        start(awq, draft_model=str(export(floats, tmp_path / "m", "int4")))


@pytest.fixture
def with_4_bit_copies(monkeypatch):
    monkeypatch.setattr(layers, "_RUNTIME_BYTES", 0)


def test_a_4_bit_copy_is_made_between_steps_and_changes_no_answer(floats, with_4_bit_copies):
    drafting, plain = (start(floats, speculation=each).engine for each in ("auto", "off"))
    assert not drafting.idle
    assert plain.idle

    def compare(prompt, after_a_step=lambda: None):
        rows = [greedy(prompt, 40, alternatives=2, no_repeat_ngram_size=2) for _ in range(2)]
        drafting.scheduler.add(rows[0])
        events = []
        while not drafting.scheduler.idle:
            events += drafting.step()
            after_a_step()
        assert answer(events, rows[0]) == answer(drain(plain, rows[1]), rows[1])

    compare([5, 9, 30], lambda: drafting.chores.take_turn(busy=False))
    assert drafting.idle
    drafter = drafting.speculator._advisor.drafter
    drafter.cost._prices = [1e-9] * 6  # So that it is used, whatever this machine's timings.
    before = drafting.speculator.counts.accepted
    compare([11, 12])
    assert drafting.speculator.counts.accepted - before >= 10


def test_an_embedding_that_is_not_the_head_gets_no_copy(tmp_path, with_4_bit_copies):
    model = tiny.save_model(tmp_path, hidden_size=384, tie_word_embeddings=False)
    model.bfloat16().save_pretrained(tmp_path)
    loaded = load_model(tmp_path, ops := open_backend("auto", 1))
    ops.prepare_draft()
    copies = [layer.draft for layer in ops._layers._made if layer.draft]
    list(loaded.round_drafts())
    assert [copy.outputs for copy in copies if not copy.address] == [model.config.vocab_size]


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("asked", [False, True])
def test_a_copy_never_takes_the_room_of_the_cache(floats, monkeypatch, bits, asked):
    monkeypatch.setattr(layers, "_RUNTIME_BYTES", 0 if bits == 4 else 1 << 30)
    monkeypatch.setattr(loading, "refuse_if_too_large", lambda *_: None)
    size = (floats / "model.safetensors").stat().st_size
    span = load_model(floats, open_backend("auto", 1)).span_bytes
    free, settings = size // 4, {}
    if asked:
        free, settings = free + 100 * span, {"kv_cache_tokens": 100 * BLOCK_SIZE}

    def engine(speculation, free):
        monkeypatch.setattr(CpuOps, "available_memory", lambda self: free)
        return start(floats, speculation=speculation, **settings).engine

    tight = engine("auto", free)
    assert tight.idle
    assert tight.speculator._advisor.drafter is None
    assert tight.scheduler.blocks.size == engine("lookup", free).scheduler.blocks.size
    roomy = engine("auto", free + size)
    while not roomy.idle:
        roomy.step()
    assert roomy.speculator._advisor.drafter
