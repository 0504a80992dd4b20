"""Separate processes that come and go around a real Redis."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from tests.support.processes import free_port, health, run, wait_until
from tokenloom import Client, TokenloomError

ENDLESS = {"max_new_tokens": 400_000, "ignore_eos": True}


def test_roles_start_in_any_order_and_requests_wait_for_a_worker(cold_deployment, tiny_model):
    gateway = cold_deployment.gateway()
    cold_deployment.redis()
    gateway.wait_until(lambda: health(cold_deployment.address))
    assert health(cold_deployment.address) == "NOT_SERVING"
    tokenizer = cold_deployment.tokenizer(tiny_model)
    gateway.wait_until(lambda: health(cold_deployment.address) == "SERVING")
    assert health(f"127.0.0.1:{cold_deployment.tokenizer_port}") == "SERVING"
    with Client(cold_deployment.address) as client, ThreadPoolExecutor() as pool:
        assert [(m.workers, m.fingerprint) for m in client.list_models()] == [(0, "")]
        with pytest.raises(TokenloomError, match="token id 999"):
            client.generate([999], timeout=30)
        waiting = pool.submit(client.generate, "the", max_new_tokens=3, ignore_eos=True)
        cold_deployment.worker(tiny_model, "--threads=1")
        assert len(waiting.result().token_ids) == 3
    for process in (gateway, tokenizer):
        assert not [region.path for region in process.memory_maps() if "torch" in region.path]


def test_redis_may_restart_or_hold_junk(deployment, tiny_model):
    server = deployment.redis()
    service = deployment.serve("--model", tiny_model, "--redis-url", deployment.redis_url)
    with Client(deployment.address) as client, ThreadPoolExecutor() as pool:
        expected = client.generate("the", max_new_tokens=5)
        running = client.stream("cat", **ENDLESS)
        next(running)
        server.kill()
        server.wait()
        waiting = pool.submit(client.generate, "the", max_new_tokens=5, timeout=60)
        service.wait_until(lambda: "Waiting for the queue" in service.output())
        deployment.redis()
        assert waiting.result().outputs == expected.outputs
        assert next(running).token_ids
        running.close()

        with redis.from_url(deployment.redis_url) as store:
            store.rpush(f"tokenloom:batches:{expected.fingerprint}", b"\xff not a batch")
        service.wait_until(lambda: "damaged queue entry" in service.output())
        assert client.generate("the", max_new_tokens=5).outputs == expected.outputs


def test_a_worker_serves_every_gateway_and_frees_a_dead_ones_rows(deployment, tiny_model):
    deployment.redis()
    deployment.tokenizer(tiny_model)
    deployment.worker(tiny_model, "--threads=1", "--max-sequences=1")
    deployment.gateway()
    other_address = f"127.0.0.1:{(port := free_port())}"
    other = deployment.gateway("--port", port)
    deployment.wait_for_workers(1)
    wait_until(lambda: health(other_address) == "SERVING")
    with Client(other_address) as doomed, Client(deployment.address) as client:
        stream = doomed.stream("the", **ENDLESS)
        next(stream)
        other.kill()
        assert client.generate("the", max_new_tokens=2, timeout=60).usage


def test_requests_that_wait_for_a_first_worker_are_bounded(deployment, tiny_model):
    deployment.redis()
    deployment.tokenizer(tiny_model)
    gateway = deployment.gateway("--max-backlog=3", "--queue-timeout=2")
    gateway.wait_until(lambda: health(deployment.address) == "SERVING")
    with Client(deployment.address, retry_timeout=0) as client:
        codes = [each.error.code.name for each in client.generate([[1]] * 5, raise_errors=False)]
    assert codes == ["UNAVAILABLE"] * 3 + ["RESOURCE_EXHAUSTED"] * 2


def test_a_one_off_run_keeps_to_itself_on_a_shared_redis(deployment, tiny_model):
    deployment.redis()
    deployment.tokenizer(tiny_model)
    gateway = deployment.gateway()
    gateway.wait_until(lambda: health(deployment.address) == "SERVING")
    flags = ("--model", tiny_model, "--redis-url", deployment.redis_url, "--max-new-tokens=3")
    done = run("generate", *flags, "the")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, "ran out of tokens" in line) == (0, True)
    with redis.from_url(deployment.redis_url) as store:
        assert store.info("commandstats")["cmdstat_rpush"]["calls"] == 1
    assert "joined" not in gateway.output()
