"""Tells the gateways what the worker can take, so that a full one still serves other callers."""

import asyncio
from collections.abc import Callable
from typing import cast

from tokenloom.v1 import worker_pb2
from tokenloom_model.scheduling.openings import Openings, openings
from tokenloom_model.serving.claims import Claims
from tokenloom_model.serving.link import Link
from tokenloom_model.serving.links import Links
from tokenloom_model.serving.loop import EngineLoop

_REPORT_SECONDS = 0.05


async def keep_reporting(links: Links, claims: Claims, now: Callable[[], worker_pb2.Room]) -> None:
    told: dict[Link, tuple[worker_pb2.Room, int]] = {}
    while True:
        room = now()
        full = room.HasField("interactive") or room.HasField("bulk")
        news = room, claims.batches if full else 0
        for link in links:
            if link.up and told.get(link) != news:
                link.send(worker_pb2.AttachRequest(room=room))
        told = {link: news for link in links if link.up}
        await asyncio.sleep(_REPORT_SECONDS)


def describe(claims: Claims, engine: EngineLoop, places: int) -> worker_pb2.Room:
    """It counts every row that is claimed, whether or not the engine has seen it."""
    attempts, waiting = claims.attempts(), engine.waiting
    starting = waiting | claims.unanswered
    interactive = [row for row in attempts if not row.bulk]
    room = worker_pb2.Room(waiting=[each for row, each in attempts.items() if row in waiting])
    if not (has_room := engine.has_room):
        _write(openings(interactive, starting, places), room.interactive)
    if not engine.has_bulk_room:
        left = max(0, places - sum(row.width for row in interactive))
        _write(openings((row for row in attempts if row.bulk), starting, left), room.bulk)
    elif has_room and not waiting:
        room.half_empty = 2 * sum(row.width for row in attempts) <= places
    return room


def _write(found: Openings, message: worker_pb2.Openings) -> None:
    message.SetInParent()
    message.new_caller = found.new_caller
    for caller, own in found.callers.items():
        requests = cast(dict[int, int], own.requests)
        message.callers.add(
            caller=caller, places=own.places, new_request=own.new_request, requests=requests
        )
