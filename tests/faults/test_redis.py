"""Running streams never notice Redis, and waiting requests are pushed again."""

import tempfile
from pathlib import Path

import pytest
import redis

from tests.faults.streams import results, start_all, under_way
from tests.support.processes import Process, free_port, start_redis, wait_until
from tokenloom import TokenloomError


def batch_lists(store):
    return store.keys("tokenloom:batches:*")


@pytest.fixture
def busy(cluster):
    """One set of streams runs and fills the worker, and another waits, in part in Redis."""
    gateway = cluster.gateway()
    cluster.worker("--max-sequences=8", pace=0.015)
    running = under_way(client := cluster.client(gateway))
    waiting = start_all(client)
    store = cluster.store()
    wait_until(lambda: batch_lists(store))
    return gateway, running, waiting


def test_redis_restarts_empty(cluster, busy, undisturbed):
    _, running, waiting = busy
    cluster.redis_server.kill()
    assert results(running) == undisturbed
    assert not any(reader.ended for reader in waiting.values())
    cluster.redis()
    assert results(waiting) == undisturbed


def test_redis_answers_nothing_for_a_while(cluster, busy, undisturbed):
    gateway, running, waiting = busy
    cluster.redis_server.suspend()
    assert results(running) == undisturbed
    gateway.wait_for("Waiting for the queue")
    cluster.redis_server.resume()
    assert results(waiting) == undisturbed


def test_a_batch_is_popped_and_never_claimed(cluster, busy, undisturbed):
    _, running, waiting = busy
    store = cluster.store()
    assert store.lpop(batch_lists(store)[0])
    assert results(running) == results(waiting) == undisturbed


def test_redis_is_full(cluster, undisturbed):
    gateway, store = cluster.gateway(), cluster.store()
    cluster.worker(pace=0.005)
    running = under_way(client := cluster.client(gateway))
    store.config_set("maxmemory", 1)
    waiting = start_all(client)
    gateway.wait_for("maxmemory")
    assert results(running) == undisturbed
    assert not any(reader.deltas for reader in waiting.values())
    store.config_set("maxmemory", 0)
    assert results(waiting) == undisturbed


def test_an_outage_past_the_queue_timeout_is_named(cluster):
    gateway = cluster.gateway("--queue-timeout=1")
    cluster.worker()
    cluster.wait_for_workers(1, gateway)
    cluster.redis_server.kill()
    with pytest.raises(TokenloomError, match=f"UNAVAILABLE: .*Redis at .*:{cluster.redis_port}"):
        cluster.client(gateway).generate("the")


def test_idle_workers_that_the_queue_does_not_reach_are_not_waited_for_for_ever(bare):
    bare.redis("--rename-command", "LPOS", "", "--rename-command", "BLPOP", "")
    bare.tokenizer()
    gateway = bare.gateway("--queue-timeout=1")
    bare.worker()
    bare.wait_for_workers(1, gateway)
    with pytest.raises(TokenloomError, match=r"UNAVAILABLE: .*are idle.*unknown command .LPOS.$"):
        bare.client(gateway).generate("the", timeout=20)
    assert "Failing 1 rows" in gateway.output()


def test_damaged_entries_are_dropped_and_counted(cluster, undisturbed):
    client, worker = cluster.client(cluster.gateway()), cluster.worker()
    key = f"tokenloom:batches:{client.generate('the', max_new_tokens=1).fingerprint}"
    pickled = b"\x80\x04\x95\x05\x00\x00\x00\x00\x00\x00\x00\x8c\x01a\x94."
    cluster.store().rpush(key, b"\xff junk", pickled, b"\x12\x00")
    worker.wait_for("damaged queue entry of 2 bytes (3 so far)")
    assert results(start_all(client)) == undisturbed


def test_sentinel_fails_redis_over(bare, undisturbed):
    login = ("--requirepass", "p@ss", "--masterauth", "p@ss", "--repl-diskless-sync-delay", 0)
    master = bare.redis(*login)
    replica_of = ("--replicaof", "127.0.0.1", bare.redis_port)
    replica = start_redis(bare, free_port(), *login, *replica_of)
    replica.wait_until(lambda: "Finished with success" in replica.output())
    config = Path(bare.enter_context(tempfile.TemporaryDirectory()), "sentinel.conf")
    config.write_text(
        f"bind 127.0.0.1\nport {(port := free_port())}\nrequirepass watcher\n"
        f"sentinel monitor main 127.0.0.1 {bare.redis_port} 1\nsentinel auth-pass main p@ss\n"
        "sentinel down-after-milliseconds main 1000\nsentinel failover-timeout main 3000\n"
    )
    sentinel = bare.enter_context(Process("redis-server", config, "--sentinel"))
    sentinel.wait_until(lambda: "+slave" in sentinel.output())
    with redis.Redis(port=port, password="watcher") as watcher:
        wait_until(lambda: watcher.sentinel_slaves("main")[0]["master-link-status"] == "ok")
    hosts = f"127.0.0.1:{free_port()},127.0.0.1:{port}"  # The first Sentinel is down.
    bare.redis_url = f"redis+sentinel://:p%40ss@{hosts}/main/1?sentinel_password=watcher"
    bare.tokenizer()
    bare.worker(pace=0.005)
    running = under_way(client := bare.client(bare.gateway()))
    master.kill()
    waiting = start_all(client)
    assert results(running) == results(waiting) == undisturbed
    assert "+switch-master" in sentinel.output()
