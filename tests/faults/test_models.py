"""Streams of every kind of model outlive their worker, as those of any other do."""

import pytest

from scripts.make_gguf import quantise
from tests.faults.streams import results, start_all, under_way
from tests.support import tiny
from tests.support.cluster import Cluster
from tests.support.gguf_files import save_checkpoint

FAMILIES = {"qwen3_5_moe_text": tiny.QWEN35_MOE, "gpt_oss": tiny.GPT_OSS}
FAMILIES["gemma4_text"] = tiny.GEMMA4_MOE | tiny.GEMMA4_SHARED


@pytest.mark.parametrize("kind", ["Q4_K_M", "int4", *FAMILIES])
def test_a_killed_workers_streams_go_on_with_other_kernels(tiny_gguf, tmp_path, kind):
    model, flags = tiny_gguf.folder, ["--precision=int4"]
    if kind in FAMILIES:
        save_checkpoint(tmp_path, kind, **FAMILIES[kind])
        model, flags = tmp_path, []
    elif kind != "int4":
        model, flags = quantise(tiny_gguf.whole, tmp_path / "model.gguf", kind), []
    with Cluster(model) as cluster:
        cluster.redis()
        cluster.tokenizer()
        gateway, doomed = cluster.gateway(), cluster.worker(*flags, pace=0.1)
        readers = under_way(client := cluster.client(gateway))
        cluster.worker(*flags, "--step-tokens=7", "--backend=cpu-portable")
        cluster.wait_for_workers(2, gateway)
        doomed.kill()
        assert results(readers) == results(start_all(client))
        assert "was lost with 6 rows" in gateway.output()
