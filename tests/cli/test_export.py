"""`tokenloom export` and its folders, through real processes."""

import os
import resource
import shutil
import signal
import socket
from functools import partial
from types import SimpleNamespace

import huggingface_hub
import pytest

from tests.support import tiny
from tests.support.cluster import Cluster
from tests.support.exporting import signal_while_exporting
from tests.support.forked import Forked
from tests.support.processes import run
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom.runtime.manifest import PACKED_WEIGHTS


def finish(*arguments, **options):
    with Forked(*arguments, **options) as command:
        return command.wait(120), command.output()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny.save_model(folder := tmp_path_factory.mktemp("source"))
    (folder / "LICENSE").write_text("Terms")
    return folder


@pytest.fixture(scope="module")
def exported(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports") / "tiny"
    status, output = finish("export", source, folder, "--precision=int8")
    assert (status, output.endswith("MiB in int8\n")) == (0, True), output
    return folder


@pytest.mark.integration
def test_workers_share_an_exports_pages_and_its_sources_fingerprint(source, exported):
    def mapped(worker):
        path = str(exported / PACKED_WEIGHTS)
        (mapping,) = [each for each in worker.memory_maps() if each.path == path]
        return mapping

    with Cluster(exported) as cluster:
        cluster.redis()
        cluster.tokenizer()
        client = cluster.client(gateway := cluster.gateway())
        first = cluster.worker()
        alone = mapped(first)
        assert alone.pss == alone.rss == alone.size >= (exported / PACKED_WEIGHTS).stat().st_size
        second = cluster.worker()
        cluster.wait_for_workers(2, gateway)
        expected = client.generate("the cat", max_new_tokens=8)
        for mapping in map(mapped, (first, second)):
            assert (mapping.rss, mapping.pss, mapping.anonymous) == (alone.rss, alone.rss // 2, 0)

        cluster.worker("--precision=int8", model=f"tiny={source}")
        cluster.wait_for_workers(3, gateway)
        (model,) = client.list_models()
        assert (model.workers, model.precision) == (3, "int8")
        for worker in (first, second):
            worker.kill()
        cluster.wait_for_workers(1, gateway)
        assert client.generate("the cat", max_new_tokens=8).outputs == expected.outputs


@pytest.mark.integration
def test_an_export_runs_without_the_hub_or_its_cache(exported, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        url = f"http://127.0.0.1:{hub.getsockname()[1]}"
        env = dict.fromkeys(("HF_ENDPOINT", "http_proxy", "https_proxy"), url)
        env |= {"HF_HOME": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1"}
        done = run("generate", "--model", exported, "--max-new-tokens=4", "the cat", env=env)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()
    assert done.returncode == 0
    assert names(tmp_path) == []
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torch" in imported
    assert not imported & {"huggingface_hub", "transformers"}


@pytest.mark.integration
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_nothing(source, tmp_path, number):
    prepare = partial(signal_while_exporting, number)
    status, output = finish("export", source, tmp_path / "out", prepare=prepare)
    assert (status, output.strip(), names(tmp_path)) == (128 + number, "", [])


@pytest.mark.integration
def test_the_next_export_clears_what_a_killed_one_left(source, tmp_path):
    prepare = partial(signal_while_exporting, signal.SIGKILL)
    assert finish("export", source, tmp_path / "out", prepare=prepare)[0] == -signal.SIGKILL
    (remains,) = names(tmp_path)
    assert remains.startswith(".out.partial-export-")
    assert finish("export", source, tmp_path / "out")[0] == 0
    assert names(tmp_path) == ["out"]


@pytest.mark.integration
def test_a_write_that_fails_gets_one_line_and_leaves_nothing(source, tmp_path):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (100_000, 100_000))
    status, output = finish("export", source, tmp_path / "out", prepare=limit)
    assert output == f"Error: cannot write {tmp_path / 'out'}: File too large\n"
    assert (status, names(tmp_path)) == (1, [])


@pytest.mark.integration
def test_a_folder_in_use_is_refused_before_the_model_is_looked_for(source):
    before = names(source)
    status, output = finish("export", "./no/such/model", source)
    assert output == f"Error: {source} is not empty; name a new folder, or remove it first\n"
    assert (status, names(source)) == (1, before)


@pytest.mark.integration
def test_serve_refuses_another_precision_in_one_line(exported):
    status, output = finish("serve", "--port=0", "--model", exported, "--precision=float32")
    (line,) = output.splitlines()
    assert status == 1
    assert "is in int8, so it cannot run with --precision float32" in line


@pytest.mark.integration
def test_an_export_on_the_hub_is_fetched_whole_and_its_licence_on_request(
    exported, tmp_path, monkeypatch
):
    files = [SimpleNamespace(rfilename=name) for name in os.listdir(exported)]
    info = SimpleNamespace(sha="0", siblings=files)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda _, name, **__: shutil.copy(exported / name, tmp_path),
    )
    model = ModelSource.parse("org/export")
    assert PACKED_WEIGHTS not in names(fetch(model, weights=False))
    assert ["LICENSE", *names(fetch(model, weights=True))] == names(exported)
    assert names(fetch(model, weights=True, licences=True)) == names(exported)
