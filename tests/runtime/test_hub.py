import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from tests.support import tiny
from tests.support.processes import DISTILGPT2
from tokenloom.cli.fetching import fetch_model
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom_model.settings import WorkerSettings


def test_a_model_is_named_as_it_was_given(tmp_path):
    (folder := tmp_path / "lr=3@e4").mkdir()
    assert ModelSource.parse("org/model@v2") == ModelSource("org/model", "org/model@v2")
    assert ModelSource.parse("small=org/model") == ModelSource("small", "org/model")
    assert ModelSource.parse(str(folder)) == ModelSource(str(folder), str(folder))
    assert ModelSource.parse(f"{folder}={folder}") == ModelSource(str(folder), str(folder))


@pytest.mark.integration
def test_a_download_reports_progress_and_then_serves_without_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    source, reports = ModelSource.parse(DISTILGPT2), []
    folder = fetch(source, weights=False, progress=lambda *report: reports.append(report))
    size = (folder / "tokenizer.json").stat().st_size
    assert (f"Downloading {DISTILGPT2} tokenizer.json", size, size) in reports
    assert not (folder / "model.safetensors").exists()

    def unreachable(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    assert fetch(source, weights=False) == folder
    with pytest.raises(FatalError, match=r"'org/other' .* no route"):
        fetch(ModelSource.parse("org/other"), weights=False)


@pytest.mark.integration
def test_weights_are_downloaded_only_once_the_config_has_passed(tmp_path, monkeypatch):
    tiny.save_model(remote := tmp_path / "remote")
    (cache := tmp_path / "cache").mkdir()
    files = [SimpleNamespace(rfilename=path.name) for path in remote.iterdir()]
    info = SimpleNamespace(sha="0", siblings=files)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: info)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, name, **__: shutil.copy(remote / name, cache)
    )
    source = ModelSource.parse("org/model")

    tiny.edit_json(remote / "config.json", add_cross_attention=True)
    with pytest.raises(FatalError, match="add_cross_attention"):
        fetch_model(source, WorkerSettings())
    assert not (cache / "model.safetensors").exists()

    shown = []
    for _ in range(2):
        assert fetch(source, weights=True, before_weights=shown.append) == cache
    assert shown == [cache]
    assert (cache / "model.safetensors").exists()
