"""Weights that are not numbers never give an answer."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny
from tests.support.engines import Bench
from tests.support.rows import answer, drain, scored
from tokenloom.runtime.errors import FatalError
from tokenloom_model import startup
from tokenloom_model.scheduling.rows import Failure
from tokenloom_model.settings import WorkerSettings


def damaged(folder, name, row):
    tiny.save_model(folder, "llama", tie_word_embeddings=False)
    tensors = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    tensors[name][row, 0] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_a_worker_does_not_start_on_them(precision, tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "keep_freed_memory", lambda: None)
    folder = damaged(tmp_path, "model.layers.1.mlp.down_proj.weight", 3)
    with pytest.raises(FatalError, match=f"{folder} gives logits that are not numbers"):
        startup.load("any", folder, WorkerSettings(threads=1, precision=precision))


def test_a_text_that_meets_them_gets_no_score_and_its_neighbour_does(tmp_path):
    engine = Bench(damaged(tmp_path, "model.embed_tokens.weight", 7)).engine()
    spoilt, sound = scored([5, 7, 9]), scored([5, 8, 9])
    events = drain(engine, spoilt, sound)
    assert [event for event in events if event.row is spoilt] == [
        Failure(spoilt, "the text has no score: the model's logits are not numbers")
    ]
    assert [logprob.value < 0 for logprob in answer(events, sound)[2]] == [True, True]
