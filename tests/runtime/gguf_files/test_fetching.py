import shutil

import pytest

from tests.support import hub
from tests.support.gguf_files import rewritten
from tests.support.hub import COMMIT, REPOSITORY
from tokenloom.cli.fetching import fetch_model
from tokenloom.runtime.checkpoint import read_card
from tokenloom.runtime.errors import FatalError
from tokenloom.runtime.gguf_files.tensors import read_tensors
from tokenloom.runtime.hub import ModelSource, fetch
from tokenloom_model.settings import WorkerSettings


def fetched(value, weights=True, **options):
    return fetch(ModelSource.parse(str(value)), weights, **options)


@pytest.fixture
def server(tiny_gguf, tmp_path, monkeypatch):
    (folder := tmp_path / "remote" / "BF16").mkdir(parents=True)
    shutil.copy(tiny_gguf.whole, folder.parent / "model-Q4_K_M.gguf")
    for part in tiny_gguf.parts:
        shutil.copy(part, folder)
    with hub.serving(folder.parent) as server:
        hub.use_in_this_process(server, tmp_path, monkeypatch)
        server.downloaded = lambda: sorted(p.name for p in (tmp_path / "cache").rglob("*.gguf"))
        yield server


@pytest.mark.parametrize("revision", ["", "@v2", f"@{COMMIT}"])
def test_only_the_tagged_file_is_downloaded_and_it_then_serves_without_the_hub(
    revision, server, tiny_gguf
):
    source, shown = ModelSource.parse(f"{REPOSITORY}:q4_k_m{revision}"), []
    assert source.name == f"{REPOSITORY}:q4_k_m"
    paths = {fetch(source, True, before_weights=shown.append) for _ in range(2)}
    assert len(shown) == 1
    assert server.downloaded() == ["model-Q4_K_M.gguf"]
    server.down = True
    (path,) = paths | {fetch(source, True), fetch(source, False)}
    assert path.read_bytes() == tiny_gguf.whole.read_bytes()
    with pytest.raises(FatalError, match="cannot be fetched from the Hugging Face hub"):
        fetched(f"{REPOSITORY}:BF16{revision}")


def test_every_part_of_a_split_model_is_downloaded(server, tiny_gguf):
    path = fetched(f"{REPOSITORY}:BF16")
    assert server.downloaded() == [part.name for part in tiny_gguf.parts]
    assert read_tensors(path).keys() == read_tensors(tiny_gguf.whole).keys()
    server.down = True
    assert fetched(f"{REPOSITORY}:BF16") == path


def test_a_tokenizer_worker_downloads_only_the_header(server, tiny_gguf):
    whole = rewritten(tiny_gguf.whole, server.folder / "a-Q8_0.gguf", {"note": "a" * 1_500_000})
    header = fetched(location := f"{REPOSITORY}:Q8_0", weights=False)
    assert header.stat().st_size == 2 << 20 < whole.stat().st_size / 2
    assert read_card(header) == read_card(whole)
    assert server.downloaded() == []
    server.down = True
    assert fetched(location, weights=False) == header
    with pytest.raises(FatalError, match="cannot be fetched from the Hugging Face hub"):
        fetched(location)


def test_a_file_that_cannot_run_is_refused_before_it_is_downloaded(server, tiny_gguf):
    rewritten(tiny_gguf.whole, server.folder / "a-Q8_0.gguf", {"llama.expert_group_count": 8})
    with pytest.raises(FatalError, match=r"llama\.expert_group_count is 8"):
        fetch_model(ModelSource.parse(f"{REPOSITORY}:Q8_0"), WorkerSettings())
    (server.folder / "a-Q8_0.gguf").write_bytes(tiny_gguf.whole.read_bytes()[:500])
    with pytest.raises(FatalError, match=rf"^{server.url}/.*/a-Q8_0.gguf is cut short"):
        fetched(f"{REPOSITORY}:Q8_0")
    assert server.downloaded() == []


def test_a_missing_or_unknown_tag_is_answered_with_those_that_there_are(server):
    (server.folder / "config.json").write_text("{}")
    with pytest.raises(FatalError, match=f"choose one as {REPOSITORY}:TAG, of: BF16, Q4_K_M$"):
        fetched(REPOSITORY)
    with pytest.raises(FatalError, match=r"no GGUF file tagged Q5_0; it has: BF16, Q4_K_M$"):
        fetched(f"{REPOSITORY}:Q5_0")


def test_a_local_file_is_known_by_its_suffix_or_its_opening(tmp_path):
    for name in ("lr=3@a.gguf", "sha256-0"):
        (path := tmp_path / name).write_bytes(b"GGUF" if name[0] == "s" else b"")
        assert ModelSource.parse(str(path)) == ModelSource(str(path), str(path))
        assert fetched(f"name={path}") == path
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FatalError, match="is a file; give a GGUF file, or the folder"):
        fetched(tmp_path / "notes.txt")
    with pytest.raises(FatalError, match=r"one of its GGUF files: lr=3@a\.gguf$"):
        fetched(tmp_path)
    with pytest.raises(FatalError, match=r"model file 'absent\.gguf' does not exist"):
        fetched("absent.gguf")


def test_a_tag_that_cannot_be_meant_is_refused_without_asking_the_hub(tmp_path):
    (path := tmp_path / "model.gguf").touch()
    for ending in (":Q4_K_M", "@main"):
        with pytest.raises(FatalError, match="is a file, which has no tag or revision"):
            fetched(f"{path}{ending}")
    for location in ("owner/model:", "owner/model:@main"):
        with pytest.raises(FatalError, match="has an empty tag"):
            fetched(location)
