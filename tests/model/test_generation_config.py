import json

import pytest
from google.protobuf.json_format import MessageToDict

from tests.support import tiny
from tests.support.exporting import export, start
from tokenloom.runtime.errors import FatalError
from tokenloom_model import startup
from tokenloom_model.generation_config import SamplingDefaults, read_sampling_defaults
from tokenloom_model.serving import wire
from tokenloom_model.settings import WorkerSettings


def defaults(folder, settings, name="generation_config.json"):
    (folder / name).write_text(json.dumps(settings))
    return read_sampling_defaults(folder)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"eos_token_id": 2, "top_k": None, "max_new_tokens": 9}, {"max_new_tokens": 9}),
        ({"do_sample": True}, {}),
        ({"do_sample": True, "top_k": 1}, {"top_k": 1}),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6, "top_k": 5}, {"temperature": 0, "top_k": 5}),
        ({"min_p": 0.1, "repetition_penalty": 2}, {"min_p": 0.1, "repetition_penalty": 2}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 40.0}, {"top_k": 40}),
        ({"top_p": 0}, {"top_k": 1}),
        ({"typical_p": 0.5, "suppress_tokens": [], "guidance_scale": 1.0}, {}),
    ],
)
def test_sampling_defaults_are_what_the_file_states(tmp_path, settings, expected):
    assert defaults(tmp_path, settings) == SamplingDefaults(**expected)


def test_an_older_checkpoint_states_them_in_its_config_among_the_librarys_own(tmp_path):
    config = {"do_sample": False, "top_k": 50, "top_p": 1.0, "temperature": 0.7, "n_head": [1]}
    assert defaults(tmp_path, config, "config.json") == SamplingDefaults(temperature=0.7)
    assert defaults(tmp_path, {}) == SamplingDefaults()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": "0.7"},
        {"temperature": float("nan")},
        {"temperature": float("inf")},
        {"top_k": 1.5},
        {"top_k": True},
        {"top_p": 1.5},
        {"min_p": [0.1]},
        {"repetition_penalty": 0},
        {"do_sample": "false"},
        {"guidance_scale": 2},
        {"sequence_bias": [[[5], -2.0]]},
        {"typical_p": 0.5, "do_sample": True},
    ],
)
def test_a_bad_or_unimplemented_setting_is_refused_by_name(tmp_path, settings):
    with pytest.raises(FatalError, match=rf"generation_config\.json: {next(iter(settings))} is "):
        defaults(tmp_path, settings)


def test_beams_and_lengths_are_defaults_too(tmp_path):
    stated = {"num_beams": 4, "early_stopping": True, "min_length": 9, "no_repeat_ngram_size": 3}
    assert defaults(tmp_path, stated) == SamplingDefaults(**stated)
    idle = {"num_beams": 1, "min_length": 0, "length_penalty": 2.0}
    assert defaults(tmp_path, idle) == SamplingDefaults()
    for name in "num_beam_groups", "diversity_penalty", "forced_bos_token_id":
        with pytest.raises(FatalError, match=f"{name} is 2, which is not implemented"):
            defaults(tmp_path, {name: 2})
    with pytest.raises(FatalError, match="num_beams is 4, and beams that sample"):
        defaults(tmp_path, {"num_beams": 4, "do_sample": True})


def test_they_are_refused_before_weights_are_fetched_or_exported(tmp_path):
    tiny.save_model(folder := tmp_path / "model")
    tiny.edit_json(folder / "generation_config.json", top_p=2)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FatalError, match="top_p is 2"):
        startup.check(folder, WorkerSettings())
    with pytest.raises(FatalError, match="top_p is 2"):
        export(folder, tmp_path / "export")


def test_a_worker_announces_them_and_keeps_its_fingerprint(tmp_path):
    tiny.save_model(tmp_path)
    before = wire.hello(start(tmp_path))
    tiny.edit_json(tmp_path / "generation_config.json", do_sample=False, top_k=0, top_p=0.5)
    after = wire.hello(start(tmp_path))
    assert MessageToDict(before.sampling_defaults) == {}
    assert MessageToDict(after.sampling_defaults) == {"temperature": 0, "topK": 0, "topP": 0.5}
    assert (after.fingerprint, after.tokenizer_hash) == (before.fingerprint, before.tokenizer_hash)
