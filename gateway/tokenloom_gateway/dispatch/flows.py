"""Unclaimed attempts by who sent them, wherever they wait."""

from collections.abc import Container, Iterator

from tokenloom.v1.worker_pb2 import Openings
from tokenloom_gateway.admission.callers import Caller
from tokenloom_gateway.dispatch.attempts import Attempt, Group

Flow = Group | str  # A request of several rows, or a connection's requests of one.


class Flows:
    def __init__(self) -> None:
        self._callers: dict[bytes, dict[Flow, dict[Attempt, None]]] = {}
        self._flow_of: dict[Attempt, Flow] = {}

    def add(self, attempt: Attempt) -> None:
        job = attempt.job
        self._flow_of[attempt] = flow = job.group if job.group.rows > 1 else job.caller.connection
        self._callers.setdefault(job.caller.id, {}).setdefault(flow, {})[attempt] = None

    def discard(self, attempt: Attempt) -> None:
        if (flow := self._flow_of.pop(attempt, None)) is None:
            return
        flows = self._callers[attempt.job.caller.id]
        del flows[flow][attempt]
        if not flows[flow]:
            del flows[flow]
        if not flows:
            del self._callers[attempt.job.caller.id]

    def count(self, caller: Caller, several: bool) -> int:
        """The caller's rows in requests of several, or of one."""
        flows = self._callers.get(caller.id, {})
        return sum(len(rows) for flow, rows in flows.items() if isinstance(flow, Group) == several)

    def welcome(self, openings: Openings, taken: Container[Attempt]) -> Iterator[Attempt]:
        """The attempts that a full worker would start, all together, leaving out those `taken`."""
        listed = {each.caller: each for each in openings.callers}
        given = 0
        for caller, flows in self._callers.items():
            own = listed.get(caller)
            places = own.places if own else openings.new_caller
            if not (places or (own and (own.new_request or any(own.requests.values())))):
                continue
            for attempts in flows.values():
                for attempt in attempts:
                    group = attempt.job.group.id
                    for_request = own.requests.get(group, own.new_request) if own else 0
                    if given >= max(places, for_request):
                        break
                    if attempt not in taken and not attempt.row.suspect:
                        given += attempt.row.beams.width or 1
                        yield attempt
