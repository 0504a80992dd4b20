"""A model worker that dies, stalls or stops. The first is slow, so the fault lands mid-answer."""

import signal

import grpc
import pytest

from tests.faults.streams import KINDS, LONG, Reader, moving_again, results, under_way
from tests.support.processes import free_port, health
from tests.support.relay import Relay
from tests.support.sabotage import HANGS, KILLS
from tokenloom import TokenloomError

SLOW = 0.1
ROWS = 6  # Of all the kinds together.


def test_a_killed_workers_streams_go_on_elsewhere(cluster, undisturbed):
    gateway, doomed = cluster.gateway(), cluster.worker(pace=SLOW)
    readers = under_way(cluster.client(gateway))
    cluster.worker("--step-tokens=7")
    cluster.wait_for_workers(2, gateway)
    doomed.kill()
    assert results(readers) == undisturbed
    assert f"was lost with {ROWS} rows" in gateway.output()


def test_streams_wait_for_the_only_worker_to_come_back_again_and_again(cluster, undisturbed):
    gateway, worker = cluster.gateway(), cluster.worker(pace=0.03)
    readers = under_way(cluster.client(gateway))
    for deaths in range(1, 5):  # More than would fail a request that made no progress.
        worker.kill()
        gateway.wait_for("was lost", deaths)
        worker = cluster.worker(pace=0.01)
        moving_again(readers)
    assert results(readers) == undisturbed
    assert "with 0 rows" not in gateway.output()


def test_a_frozen_worker_is_replaced_and_its_late_tokens_are_ignored(cluster, undisturbed):
    gateway, zombie = cluster.gateway("--worker-timeout=2"), cluster.worker(pace=SLOW)
    readers = under_way(cluster.client(gateway))
    zombie.suspend()
    gateway.wait_for(f"was lost with {ROWS} rows")
    cluster.worker(pace=0.01)
    moving_again(readers)
    zombie.resume()
    assert results(readers) == undisturbed
    cluster.wait_for_workers(2, gateway)  # It has dropped its rows and dialled again.
    zombie.terminate()
    assert zombie.wait() == 0
    assert "Draining" not in zombie.output()
    assert "stopped with 0 blocks" in zombie.output()


@pytest.mark.parametrize("fault", ["frozen", "hung"])
def test_a_stalled_workers_streams_go_on_elsewhere_before_it_times_out(cluster, undisturbed, fault):
    gateway = cluster.gateway("--worker-timeout=600")
    stalled = cluster.worker("--step-timeout=600", pace=SLOW, hangs=True)
    readers = under_way(client := cluster.client(gateway))
    if fault == "frozen":
        stalled.suspend()
    else:
        Reader(client, HANGS, max_new_tokens=4)
        stalled.wait_for("Hanging")
    cluster.worker()
    assert results(readers) == undisturbed
    assert ("hedging" in gateway.output(), "was lost" in gateway.output()) == (True, False)
    if fault == "frozen":
        stalled.resume()
        stalled.terminate()
        assert (stalled.wait(), "stopped with 0 blocks" in stalled.output()) == (0, True)


def test_a_worker_cut_off_from_the_gateway_but_not_from_redis_is_replaced(cluster, undisturbed):
    relay = cluster.enter_context(Relay(port := free_port()))
    flags = ("--worker-port", port, "--advertise-address", relay.address, "--worker-timeout=2")
    gateway, cut_off = cluster.gateway(*flags), cluster.worker(pace=SLOW)
    readers = under_way(cluster.client(gateway))
    relay.cut(cut_off)
    gateway.wait_for(f"was lost with {ROWS} rows")
    cluster.worker()
    assert results(readers) == undisturbed
    relay.heal()
    cluster.wait_for_workers(2, gateway)


def test_a_hung_engine_gives_up_its_rows_and_fails_its_probes(cluster, undisturbed):
    probes = f"127.0.0.1:{(port := free_port())}"
    gateway = cluster.gateway()
    hung = cluster.worker("--health-port", port, "--step-timeout=2", pace=SLOW, hangs=True)
    readers = under_way(client := cluster.client(gateway))
    assert [health(probes, name) for name in ("liveness", "readiness")] == ["SERVING"] * 2
    trigger = Reader(client, HANGS, max_new_tokens=4)
    gateway.wait_for(f"was lost with {ROWS + 1} rows")
    assert [health(probes, name) for name in ("liveness", "readiness")] == ["NOT_SERVING"] * 2
    cluster.worker()
    assert results(readers) == undisturbed
    assert trigger.result()["usage"]
    assert gateway.output().count("joined") == 2  # The hung one has not dialled again.
    hung.terminate()
    assert hung.wait(15) == 1
    assert "stuck inside a step" in hung.output()


@pytest.mark.parametrize("gateways", [1, 2])
def test_a_request_that_kills_workers_fails_alone(cluster, undisturbed, gateways):
    fronts = [cluster.gateway() for _ in range(gateways)]
    worker = cluster.worker(pace=SLOW)
    readers = under_way(cluster.client(fronts[0]))
    poison = Reader(cluster.client(fronts[-1]), KILLS, max_new_tokens=4)
    for _ in range(3):
        assert worker.wait() == -signal.SIGKILL
        worker = cluster.worker(pace=0.002, wait=False)
    with pytest.raises(TokenloomError, match="INTERNAL: 3 workers for tiny died or hung"):
        poison.result()
    assert results(readers) == undisturbed
    assert worker.poll() is None


def test_a_worker_with_another_fingerprint_never_takes_over(cluster, other_model, undisturbed):
    gateway, doomed = cluster.gateway("--queue-timeout=2"), cluster.worker(pace=SLOW)
    prompt, options = KINDS["greedy"]
    reader = Reader(client := cluster.client(gateway), prompt, **options).under_way()
    cluster.worker(model=f"tiny={other_model}")
    cluster.wait_for_workers(2, gateway)
    doomed.kill()
    fingerprint = reader.deltas[0].fingerprint
    with pytest.raises(TokenloomError, match=f"UNAVAILABLE: no model worker .* {fingerprint}"):
        reader.result()
    tokens = [token for delta in reader.deltas for token in delta.token_ids]
    assert tokens == undisturbed["greedy"]["outputs"][0][1][: len(tokens)]
    assert client.generate(prompt, max_new_tokens=2).fingerprint != fingerprint


def test_a_back_end_that_is_not_exact_fails_rather_than_splices(cluster):
    gateway, doomed = cluster.gateway(), cluster.worker("--backend=reference", pace=SLOW)
    reader = Reader(cluster.client(gateway), "the", **LONG).under_way()
    doomed.kill()
    with pytest.raises(TokenloomError, match=r"UNAVAILABLE: .*not exact"):
        reader.result()


def test_with_no_worker_a_request_waits_for_its_deadline_or_the_queue_timeout(cluster):
    client = cluster.client(cluster.gateway("--queue-timeout=2"))
    with pytest.raises(TokenloomError) as caught:
        client.generate("the", timeout=0.2)
    assert caught.value.code is grpc.StatusCode.DEADLINE_EXCEEDED
    with pytest.raises(
        TokenloomError, match=r"UNAVAILABLE: no model worker for tiny .* 2 s"
    ) as caught:
        client.generate("the")
    assert caught.value.retry_after is None


def test_a_draining_worker_finishes_its_rows_and_takes_no_more(cluster, undisturbed):
    probes = f"127.0.0.1:{(port := free_port())}"
    gateway, worker = cluster.gateway(), cluster.worker("--health-port", port, pace=0.015)
    readers = under_way(cluster.client(gateway))
    worker.terminate()
    worker.wait_for(f"Draining {ROWS} rows")
    assert (health(probes, "readiness"), health(probes, "liveness")) == ("NOT_SERVING", "SERVING")
    cluster.wait_for_workers(0, gateway)
    assert results(readers) == undisturbed
    assert worker.wait() == 0
    assert "left with 0 rows" in gateway.wait_for("left").output()


def test_at_its_deadline_a_draining_worker_hands_its_rows_over(cluster, undisturbed):
    gateway, worker = cluster.gateway(), cluster.worker("--drain-timeout=0.3", pace=SLOW)
    readers = under_way(cluster.client(gateway))
    worker.terminate()
    assert worker.wait() == 0
    cluster.worker()
    assert results(readers) == undisturbed
    assert f"left with {ROWS} rows" in gateway.output()
