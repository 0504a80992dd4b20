"""A row goes only to a worker that has its task and its features."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock

import grpc
import pytest

from tokenloom.runtime import features
from tokenloom.runtime.errors import RequestError
from tokenloom.runtime.queue.embedded import EmbeddedQueue
from tokenloom.runtime.tasks import running
from tokenloom.v1.worker_pb2 import Batch, Hello, PopRequest, Room, Row
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Job, StrandedError
from tokenloom_gateway.dispatch.catalog import Catalog
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.registry import Worker
from tokenloom_gateway.settings import GatewaySettings

BIASED = {"logit_bias": {5: 1}}
FULL = Room(interactive={})


class Fleet(Dispatcher):
    def __init__(self, **settings):
        self.queue = EmbeddedQueue()
        super().__init__(self.queue, "gateway", GatewaySettings(**settings))

    def worker(self, name, room=None, fingerprint="f", **announced):
        """One named "old" announces nothing, like a worker of 0.1.0."""
        sizes = {"cache_tokens": 9600, "block_tokens": 16, "max_sequences": 4, "exact": True}
        new = {} if name == "old" else {"features": features.FEATURES}
        hello = Hello(model="m", fingerprint=fingerprint, own_list=name, **sizes | new | announced)
        self.join(worker := Worker(hello))
        self.note_room(worker, room or Room())
        return worker

    def send(self, job=None, **fields):
        row = Row(**{"max_new_tokens": 4} | fields)
        attempt = (job or Job(Caller("a"))).attempt(row, [1], "f", asyncio.Event())
        self.submit([attempt])
        return attempt

    async def lists(self):
        """Feeds the queue and empties it. Returns the attempts' ids, by the list they were in."""
        await self.feeders["f"].refill(self.registry.of_fingerprint("f"))
        found = {}
        for name in ("f", "old", "new"):
            while entry := (await self.queue.Pop(PopRequest(fingerprint=name), None)).batch:
                found.setdefault(name, []).extend(r.attempt for r in Batch.FromString(entry).rows)
        return found


def test_the_features_are_the_fields_that_the_first_release_lacks():
    audio = {"audio.align", "audio.survey_languages"}
    assert set(features.FEATURES) >= {"logit_bias", "caller", "group", *audio}
    assert not {"grammar", "sampling.seed", "audio.samples"} & set(features.FEATURES)


def test_a_row_needs_its_task_and_what_would_change_its_answer():
    assert features.needed_by(Row(max_new_tokens=1, caller=b"a", group=1)) == {"generate"}
    assert features.needed_by(Row(max_new_tokens=1, **BIASED)) == {"generate", "logit_bias"}
    assert features.needed_by(Row(score_from=1)) == {"score"}
    assert features.needed_by(Row(max_new_tokens=1, audio={"align": True})) == {"transcribe"}


def test_a_worker_that_announces_nothing_has_the_tasks_of_its_model():
    assert features.offered_by(Hello()) == {"generate", "score"}
    assert features.offered_by(Hello(speech=True)) == {"transcribe"}


async def test_a_feature_that_every_worker_has_uses_the_shared_list():
    fleet = Fleet()
    fleet.worker("new")
    mine = fleet.send(**BIASED)
    assert await fleet.lists() == {"f": [mine.id]}


async def test_in_a_mixed_fleet_only_rows_with_a_feature_leave_the_shared_list():
    fleet = Fleet()
    fleet.worker("old"), fleet.worker("new")
    biased, plain = fleet.send(**BIASED), fleet.send()
    assert await fleet.lists() == {"f": [plain.id], "new": [biased.id]}


async def test_an_old_worker_that_joins_and_pops_the_row_loses_its_claim():
    fleet = Fleet()
    fleet.worker("new")
    mine = fleet.send(**BIASED)
    assert await fleet.lists() == {"f": [mine.id]}
    fleet.claim(old := fleet.worker("old"), [mine.id])
    assert (mine.owner, old.take_cancels()) == (None, {mine.id})
    for _ in range(2):
        await fleet.feeders["f"].audit()
    assert await fleet.lists() == {"new": [mine.id]}


async def test_a_retry_waits_for_a_worker_with_the_feature():
    fleet = Fleet()
    old, first = fleet.worker("old"), fleet.worker("new")
    fleet.claim(first, [(mine := fleet.send(**BIASED)).id])
    fleet.leave(first)
    assert await fleet.lists() == {}
    fleet.worker("new")
    fleet.leave(old)
    assert await fleet.lists() == {"f": [mine.id]}


async def test_a_row_fails_once_no_worker_has_had_its_feature_for_the_queue_timeout():
    fleet = Fleet(queue_timeout=0.1)
    fleet.worker("old")
    new = fleet.worker("new")
    mine = fleet.send(**BIASED)
    fleet.leave(new)
    async with running(fleet.run()), asyncio.timeout(30):
        await mine.wake.wait()
    assert mine.error.code is grpc.StatusCode.UNAVAILABLE
    assert "lack logit_bias" in str(mine.error)


async def test_a_full_worker_is_not_offered_a_share_that_it_cannot_run():
    fleet = Fleet()
    fleet.worker("old", Room(interactive={"new_caller": 2}))
    fleet.worker("new", FULL)
    biased, plain = fleet.send(**BIASED), fleet.send()
    assert await fleet.lists() == {"f": [plain.id], "old": [plain.id], "new": [biased.id]}


async def test_a_full_worker_gets_more_such_rows_once_the_last_have_started():
    fleet = Fleet()
    fleet.worker("old")
    new, first = fleet.worker("new", FULL), fleet.send(**BIASED)
    await fleet.lists()
    fleet.claim(new, [first.id])
    fleet.note_room(new, Room(interactive={}, waiting=[first.id]))
    second = fleet.send(**BIASED)
    assert await fleet.lists() == {}
    fleet.note_room(new, FULL)
    assert await fleet.lists() == {"new": [second.id]}


def test_a_row_is_not_taken_back_for_an_idle_worker_that_cannot_run_it():
    fleet = Fleet()
    fleet.worker("old", Room(half_empty=True))
    fleet.claim(new := fleet.worker("new"), [(mine := fleet.send(**BIASED)).id])
    fleet.note_room(new, Room(interactive={}, waiting=[mine.id]))
    fleet.rebalance("f")
    assert mine.owner is new


@pytest.mark.parametrize(
    ("announced", "fields", "lacked"),
    [({}, BIASED, "logit_bias"), ({"tasks": ["score"]}, {}, "generate")],
)
def test_a_row_that_no_worker_can_run_is_routed_again_and_then_refused(announced, fields, lacked):
    fleet, job = Fleet(), Job(Caller("a"))
    fleet.worker("old", **announced)
    with pytest.raises(StrandedError):
        fleet.send(job, **fields)
    with pytest.raises(RequestError, match=f"lack {lacked}") as caught:
        fleet.send(job, **fields)
    assert (caught.value.code, caught.value.retry_after) == (grpc.StatusCode.UNAVAILABLE, 1)


async def test_a_request_is_routed_to_the_fingerprint_that_has_its_features():
    fleet = Fleet()
    fleet.worker("old"), fleet.worker("new", fingerprint="g")
    (listed := asyncio.Event()).set()
    tokenizers = SimpleNamespace(listed=listed, hash_by_model={}, get=AsyncMock())
    catalog = Catalog(tokenizers, fleet, GatewaySettings())
    routes = [await catalog.route_to_any("m", "", {"logit_bias"}) for _ in range(20)]
    assert {route.fingerprint for route in routes} == {"g"}
