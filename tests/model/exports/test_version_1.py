"""Every release must run what earlier ones exported. Never write these folders again."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.exporting import export, start
from tests.support.rows import answer, drain, greedy
from tests.support.tiny_whisper import save_whisper
from tokenloom.runtime.manifest import PACKED_WEIGHTS

VERSION_1 = Path(__file__).parents[2] / "data/export-v1"
EXPECTED = json.loads((VERSION_1 / "expected.json").read_text())


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("gpt2-float32", "auto"),
        ("gpt2-float32", "reference"),
        ("qwen3-bfloat16", "cpu-portable"),  # Some builds round the inputs too.
        ("llama-int8", "auto"),
        ("llama-int4", "auto"),
    ],
)
def test_an_export_of_version_1_gives_the_answer_that_it_gave(name, backend):
    expected, model = EXPECTED[name], start(VERSION_1 / name, backend=backend)
    row = greedy(expected["prompt"], len(expected["tokens"]), alternatives=0)
    choices = answer(drain(model.engine, row), row)[0][0]
    assert model.precision == name.partition("-")[2]
    assert [choice.token for choice in choices] == expected["tokens"]
    logprobs = [choice.logprob.value for choice in choices]
    assert logprobs == pytest.approx(expected["logprobs"], abs=1e-3)


def test_whispers_arrays_keep_their_names_and_shapes(tmp_path):
    """Its vocabulary and positions make even the least Whisper too large to keep here."""
    save_whisper(tmp_path / "source", encoder_layers=1, decoder_layers=1)
    arrays = load_file(export(tmp_path / "source", tmp_path / "export") / PACKED_WEIGHTS)
    shapes = {k: str(list(v.shape)) for k, v in arrays.items() if not k.startswith("padding.")}
    assert shapes == EXPECTED["whisper-arrays"]
