import shutil

import pytest

from scripts.make_gguf import quantise
from tests.support import hub
from tests.support.processes import run
from tokenloom import Client

CHAT = [{"role": "user", "content": "the cat sat"}]


def answers(address, model):
    with Client(address, model=model) as client:
        prompts = ("the cat sat on", CHAT)
        return [client.generate(each, max_new_tokens=8).outputs[0].token_ids for each in prompts]


def test_a_split_file_answers_as_its_checkpoint_does(deployment, tiny_gguf):
    models = (f"--model=file={tiny_gguf.parts[0]}", f"--model=folder={tiny_gguf.folder}")
    deployment.serve(*models, "--threads=1")
    assert answers(deployment.address, "file") == answers(deployment.address, "folder")


def test_each_role_takes_a_tag_and_only_the_worker_has_torch_or_the_weights(
    cold_deployment, tiny_gguf, tmp_path, monkeypatch
):
    (remote := tmp_path / "remote").mkdir()
    path = quantise(tiny_gguf.whole, remote / "model-Q4_K_M.gguf", "Q4_K_M")
    server = cold_deployment.enter_context(hub.serving(remote))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    model = f"{hub.REPOSITORY}:Q4_K_M"
    cold_deployment.redis()
    light = [cold_deployment.tokenizer(model, f"local={path}"), cold_deployment.gateway()]
    cold_deployment.worker(model, "--threads=1")
    cold_deployment.wait_for_workers(1)
    assert all(answers(cold_deployment.address, model))
    mapped = [each.path for process in light for each in process.memory_maps()]
    assert not [name for name in mapped if "libtorch" in name or str(tmp_path) in name]


@pytest.mark.parametrize("flag", ["--model", "--draft-model"])
def test_a_cut_file_ends_a_command_with_one_line(flag, tiny_gguf, tmp_path):
    with open(path := shutil.copy(tiny_gguf.whole, tmp_path), "r+b") as file:
        file.truncate(1_000_000)
    done = run("generate", "--model", tiny_gguf.whole, flag, path, "the cat")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert f"{path} is cut short or damaged: it has 1000000 bytes" in line
