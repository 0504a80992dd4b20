import json

from tests.faults.streams import Reader
from tests.support.processes import free_port, run, wait_until
from tokenloom import Client


def test_a_running_request_shows_under_its_model_and_its_worker(tiny_service):
    def busy():
        answer = json.loads(run("status", "--address", tiny_service, "--json").stdout)
        return answer["models"][0]["workers"][0]["load"]["running"] == 1 and answer

    with Client(tiny_service) as client:
        (model,) = client.list_models()
        Reader(client, "the cat", max_new_tokens=400_000, ignore_eos=True).under_way()
        answer = wait_until(busy)
        nowhere = f"127.0.0.1:{free_port()}"
        done = run("status", "--address", f"{nowhere},{tiny_service}")
    assert (answer["open_calls"], answer["queue_reachable"]) == (1, True)
    assert answer["models"][0]["workers"][0]["load"]["kv_cache_usage"] > 0

    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: no gateway answers at {nowhere}")
    lines = [line.split() for line in done.stdout.splitlines() if line]
    assert lines[1:3] == [["MODEL", "WORKERS", "RUNNING", "WAITING", "QUEUED"], ["tiny", *"1100"]]
    release = answer["release"]
    assert lines[4][1:-1] == ["tiny", release, model.backend, "float32", model.fingerprint, *"10"]


def test_the_caches_size_and_hit_rate_are_shown(deployment, tiny_model):
    def load():
        answer = json.loads(run("status", "--address", deployment.address, "--json").stdout)
        return answer["models"][0]["workers"][0].get("load", {})

    deployment.serve(f"--model={tiny_model}", "--threads=1", "--kv-cache-tokens=1600")
    with Client(deployment.address) as client:
        for _ in range(2):
            client.generate([5] * 40, max_new_tokens=1)
    wait_until(lambda: load().get("prefix_cache_hit_rate") == 0.4)
    assert (load()["kv_cache_tokens"], load()["prefix_cache_tokens"]) == (1600, 48)
    titles, cache = run("status", "--address", deployment.address).stdout.splitlines()[-3:-1]
    assert titles.split() == ["WORKER", "CACHE", "SIZE", "CACHED", "TOKENS", "HIT", "RATE"]
    assert cache.split()[1:] == ["1600", "48", "40.0%"]
