"""Which workers speculate, and which draft models they refuse."""

import pytest

from tests.support import processes, tiny
from tests.support.engines import random_prompts
from tests.support.exporting import export
from tests.support.rows import answer, drain, sampled
from tokenloom.cli.fetching import fetch_draft
from tokenloom.runtime.errors import FatalError
from tokenloom_model import startup
from tokenloom_model.settings import WorkerSettings


@pytest.fixture(autouse=True)
def allocator_untouched(monkeypatch):
    monkeypatch.setattr(startup, "keep_freed_memory", lambda: None)


def load(folder, **settings):
    return startup.load("any", folder, WorkerSettings(threads=1, kv_cache_tokens=256, **settings))


def test_no_way_of_drafting_changes_the_fingerprint_or_an_answer(tiny_model, tmp_path):
    tiny.save_model(tmp_path, "gpt2", max_position_embeddings=12)
    (prompt,), outcomes = random_prompts([5], tiny.VOCAB_SIZE), []
    for settings in ({"speculation": "off"}, {}, {"draft_model": str(tmp_path)}):
        model, row = load(tiny_model, **settings), sampled(prompt, 40, temperature=0.3)
        assert bool(model.engine.speculator) == ("speculation" not in settings)
        outcomes.append((model.fingerprint, answer(drain(model.engine, row), row)))
    assert outcomes[1:] == outcomes[:1] * 2


def test_a_back_end_that_is_not_exact_does_not_speculate(tiny_model):
    assert not load(tiny_model, backend="reference").engine.speculator
    with pytest.raises(FatalError, match="--draft-model needs an exact back end, and reference is"):
        load(tiny_model, backend="reference", draft_model=str(tiny_model))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vocab_size": 500}, "has 500 tokens and the served model has 403"),
        ({"tokenizer": tiny.sentencepiece_tokenizer()}, "gives them other ids"),
        ({"model_type": "gpt_neox"}, "the draft model in .* is not one"),
    ],
)
def test_a_draft_model_that_does_not_suit_is_refused(tiny_model, tmp_path, options, words):
    tiny.save_model(tmp_path, **options)
    for weights in tmp_path.glob("*.safetensors"):
        weights.unlink()
    with pytest.raises(FatalError, match=f"--draft-model needs .*{words}"):
        startup.check(tiny_model, WorkerSettings(draft_model=str(tmp_path)))


def test_a_draft_export_in_another_precision_is_refused_before_any_loading(tiny_model, tmp_path):
    draft = str(export(tiny_model, tmp_path / "draft", "int8"))
    startup.check(tiny_model, WorkerSettings(precision="int8", draft_model=draft))
    with pytest.raises(FatalError, match=r"--draft-model runs in .* float32, .* is in int8"):
        startup.check(tiny_model, WorkerSettings(draft_model=draft))


def test_the_fall_back_refuses_a_draft_model(tiny_model, tmp_path):
    tiny.save_model(tmp_path, "gpt_neox")
    with pytest.raises(FatalError, match=r"--draft-model needs .* the served model in"):
        load(tmp_path, draft_model=str(tiny_model))


@pytest.mark.integration
def test_the_command_line_names_the_flag_at_fault(tiny_model, tmp_path):
    done = processes.run("generate", "a", "--speculation=off", "--draft-model", tiny_model)
    assert done.returncode == 2
    assert "tokenloom generate --help" in done.stderr
    assert "--draft-model excludes --speculation off" in done.stderr
    with pytest.raises(FatalError, match=r"--draft-model: model folder .* does not exist"):
        fetch_draft(WorkerSettings(draft_model=str(tmp_path / "none")), [])
