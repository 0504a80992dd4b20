"""Where a row is sent. "f" is the shared list, and a letter is a worker's home list."""

import random
import time
from collections import Counter

import pytest

from tests.support.dispatching import FULL, Gateway, text
from tests.support.simulated_fleet import Simulation
from tokenloom.runtime.queue import QueueError
from tokenloom.v1.status_pb2 import WorkerLoad
from tokenloom.v1.worker_pb2 import Room
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch import prefixes, routing
from tokenloom_gateway.dispatch.attempts import Job

FIRST, SECOND = text(1, 200), text(1, 200) + text(2, 100)


@pytest.fixture
def later(monkeypatch):
    def skip(seconds):
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + seconds)

    return skip


def test_a_prefix_is_found_to_within_a_part_of_what_follows_it():
    chance = random.Random(0)
    for _ in range(2000):
        earlier = chance.randint(64, 130_000)
        later = earlier + (new := chance.choice([20, 500, 30_000]))
        written = prefixes.lengths_of(earlier, prefixes.WRITTEN)
        sought = prefixes.lengths_of(later, prefixes.SOUGHT)
        assert earlier - max({0, *written} & {0, *sought}) < max(16, new / 3)
        assert (len(written) <= 14, len(sought) <= 52) == (True, True)


async def test_another_gateway_sends_the_next_turn_to_the_worker_that_had_the_last():
    one = Gateway()
    assert await one.answer(FIRST, anyone="c") == "f"
    assert await Gateway(queue=one.queue).answer(SECOND) == "c"


async def test_an_answer_counts_as_a_part_of_the_past():
    one, answer = Gateway(), text(3, 90)
    await one.answer(text(1, 10), anyone="c", tokens=answer)
    assert await Gateway(queue=one.queue).answer(text(1, 10) + answer + text(2, 20)) == "c"


async def test_bulk_rows_have_a_home_list_of_their_own():
    await (gateway := Gateway()).answer(FIRST, anyone="c")
    assert await gateway.answer(SECOND, job=Job(Caller("x"), bulk=True)) == "c:bulk"


@pytest.mark.parametrize("job", [Job(Caller("y")), Job(Caller("x"), cache_salt="salt")])
async def test_another_scope_is_not_led_there(job):
    await (gateway := Gateway()).answer(FIRST, anyone="c")
    assert await gateway.answer(SECOND, job=job) == "f"


@pytest.mark.parametrize(
    "options", [{"prefix_routing": False}, {"hello": {"prefix_cache": False}}, {"names": "a"}]
)
async def test_nothing_is_routed_where_that_is_off_or_of_no_use(options):
    await (gateway := Gateway(**options)).answer(FIRST)
    assert await gateway.answer(SECOND) == "f"


async def test_a_worker_of_an_earlier_release_gets_rows_only_from_the_shared_list():
    gateway = Gateway(hello={"home_list": "", "prefix_cache": False})
    assert await gateway.start(*gateway.send(FIRST, rows=3)) == ["f"] * 3


async def test_a_gateway_routes_by_what_it_has_seen_if_the_directory_is_refused(caplog):
    async def refuse(writes, reads):
        raise QueueError("no BITFIELD")

    gateway = Gateway()
    gateway.queue.update_slots = refuse
    await gateway.answer(FIRST, anyone="c")
    assert await gateway.answer(SECOND) == "c"
    assert caplog.text.count("no BITFIELD") == 1


@pytest.mark.parametrize(("rows", "stays"), [(4, True), (8, False)])
async def test_a_conversation_leaves_only_a_worker_that_is_far_busier_than_others(rows, stays):
    await (gateway := Gateway()).answer(FIRST, anyone="c")
    gateway.workers["c"].note_load(WorkerLoad(running=rows))
    assert ((home := await gateway.answer(SECOND)) == "c") == stays
    gateway.workers["c"].note_load(WorkerLoad())
    assert await Gateway(queue=gateway.queue).answer(SECOND + text(3, 100)) == home


async def test_a_popular_prefix_spreads_but_a_long_document_is_read_once():
    gateway = Gateway()
    attempts = [gateway.send(text(1, 500) + text(n, 50)) for n in range(2, 26)]
    await gateway.start(*attempts)
    assert max(Counter(attempt.owner for attempt in attempts).values()) <= 7
    gateway = Gateway()
    homes = [await gateway.answer(text(1, 4000) + text(n, 50)) for n in range(2, 82)]
    assert homes == ["f"] + ["a"] * 79


async def test_samples_and_scored_texts_stay_together_up_to_a_limit():
    gateway = Gateway()
    assert len(set(await gateway.start(*gateway.send(text(1, 4000), rows=12)))) == 1
    job = Job(Caller("x"), siblings=True)
    texts = [text(2, 100) + text(n, 40) for n in range(3, 43)]
    rows = [gateway.send(each, job=job, max_new_tokens=0, score_from=100) for each in texts]
    homes = Counter(await gateway.start(*rows))
    assert ("f" in homes, sorted(homes.values())) == (False, [8, routing.SIBLINGS_TOGETHER])


@pytest.mark.parametrize(("others", "spills"), [(Room(), True), (FULL, False)])
async def test_a_row_that_its_home_does_not_claim_spills_if_another_has_room(later, others, spills):
    gateway = Gateway(hello={"prefill_token_seconds": 0.05})
    await gateway.answer(FIRST, anyone="c")
    for name, worker in gateway.workers.items():
        gateway.note_room(worker, FULL if name == "c" else others)
    mine = gateway.send(SECOND)
    await gateway.feed()
    later(15)  # Less than twice what reading the prefix again would take.
    assert await gateway.lists() == {"c": [mine.id]}
    later(5)
    assert await gateway.lists() == {"f" if spills else "c": [mine.id]}


async def test_a_home_that_claims_only_other_rows_does_not_prolong_the_wait(later):
    await (gateway := Gateway("ab")).answer(FIRST)
    gateway.note_room(gateway.workers["a"], FULL)
    mine = gateway.send(SECOND)
    await gateway.feed()
    for _ in range(2):
        later(0.3)
        gateway.claim(gateway.workers["a"], [12345])
    assert await gateway.lists() == {"f": [mine.id]}


@pytest.mark.parametrize("fault", ["leave", "retire", "note_silence"])
async def test_a_row_spills_at_once_if_its_home_goes_or_stalls(fault):
    await (gateway := Gateway()).answer(FIRST, anyone="c")
    mine = gateway.send(SECOND)
    assert await gateway.lists() == {"c": [mine.id]}
    getattr(gateway, fault)(gateway.workers["c"])
    assert await gateway.lists() == {"f": [mine.id]}


async def test_a_batch_that_is_lost_from_a_home_list_is_pushed_again():
    await (gateway := Gateway()).answer(FIRST, anyone="c")
    mine = gateway.send(SECOND)
    await gateway.feed()
    gateway.queue.lists.clear()
    for _ in range(2):
        await gateway.feeders["f"].audit()
    assert await gateway.lists() == {"f": [mine.id]}


async def test_a_share_of_a_full_fleet_is_offered_to_the_rows_home():
    await (gateway := Gateway()).answer(FIRST, anyone="c")
    for worker in gateway.workers.values():
        gateway.note_room(worker, Room(interactive={"new_caller": 2}))
    mine = gateway.send(SECOND)
    assert await gateway.lists() == {"c": [mine.id], "own c": [mine.id]}


async def test_samples_that_wait_for_their_prompt_are_not_moved_away_from_it(later):
    gateway = Gateway(hello={"prefill_token_seconds": 0.05})
    await gateway.start(*(rows := gateway.send(FIRST, rows=3)))
    for worker in gateway.workers.values():
        gateway.note_room(worker, Room(half_empty=True))
    gateway.note_room(rows[0].owner, Room(waiting=[rows[2].id]))
    gateway.rebalance("f")
    assert rows[2].owner
    later(30)
    gateway.rebalance("f")
    assert not rows[2].owner


async def test_a_gateway_remembers_a_bounded_number_of_prefixes(monkeypatch):
    monkeypatch.setattr(routing, "REMEMBERED_MARKS", 50)
    router = (gateway := Gateway()).feeders["f"].router
    for number in range(40):
        await gateway.answer(text(number, 300))
        gateway.withdraw(gateway.send(text(number, 400)))
    await gateway.feed()
    assert (len(router._holders), router._prompts, router.behind) == (50, {}, False)


@pytest.mark.parametrize("seed", range(4))
def test_simulated_conversations_keep_their_workers_and_share_them_evenly(seed):
    routed, plain = (Simulation(2, 4, routing=on, seed=seed).run() for on in (True, False))
    assert (routed.cached_share > 0.95, plain.cached_share < 0.6) == (True, True)
    assert routed.busiest <= 1.5


def test_a_larger_fleet_whose_workers_come_and_go_costs_redis_no_more_for_each_request():
    outcome = Simulation(4, 32, replaced=0.2).run()
    assert (outcome.cached_share > 0.9, outcome.commands < 12) == (True, True)
