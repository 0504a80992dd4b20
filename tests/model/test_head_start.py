"""Memory that is claimed before torch loads is all used or all given back, and changes no bit."""

import pytest

from scripts.make_gguf import quantise
from tests.support import tiny
from tests.support.engines import random_prompts
from tests.support.rows import answer, drain, sampled
from tokenloom.runtime.errors import FatalError
from tokenloom_model import head_start, startup
from tokenloom_model.backends.cpu import pages
from tokenloom_model.settings import WorkerSettings

SETTINGS = WorkerSettings(threads=1, kv_cache_tokens=256, device="cpu")


@pytest.fixture(scope="module")
def file(tiny_gguf, tmp_path_factory):
    return quantise(tiny_gguf.whole, tmp_path_factory.mktemp("quantised") / "model.gguf", "Q4_0")


@pytest.fixture(autouse=True)
def nothing_left_over(monkeypatch):
    monkeypatch.setattr(pages, "for_weights", pages.HeadStart())
    monkeypatch.setattr(startup, "keep_freed_memory", lambda: None)


def test_the_weights_take_it_and_give_the_same_answer(file):
    def outcome():
        row = sampled(random_prompts([5], tiny.VOCAB_SIZE)[0], 8, temperature=1)
        return answer(drain(startup.load("any", file, SETTINGS).engine, row), row)

    without = outcome()
    head_start.claim_memory(file, SETTINGS)
    region, _ = pages.for_weights._begun
    assert outcome() == without
    assert any(region[:4096])
    assert pages.for_weights.take() is None


@pytest.mark.parametrize("settings", [{"precision": "float32"}, {"device": "cuda"}])
def test_none_is_claimed_for_weights_that_will_not_stay_as_stored(settings, file):
    head_start.claim_memory(file, WorkerSettings(**settings))
    assert pages.for_weights.take() is None


def test_none_is_claimed_without_room_or_for_a_cut_file(file, tmp_path, monkeypatch):
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[:-100])
    with pytest.raises(FatalError, match="is cut short"):
        head_start.claim_memory(cut, SETTINGS)
    monkeypatch.setattr(head_start, "available_memory", lambda: 1000)
    head_start.claim_memory(file, SETTINGS)
    assert pages.for_weights.take() is None
