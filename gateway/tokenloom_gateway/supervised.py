"""A gateway's waits, for roles that its own process restarts.

Such a role comes back or the process ends, so waiting for it is not bound by the queue timeout.
"""

import grpc

from tokenloom.runtime.errors import RequestError
from tokenloom_gateway.catalog import Catalog, Route
from tokenloom_gateway.dispatch.dispatcher import Dispatcher
from tokenloom_gateway.dispatch.lane import Lane
from tokenloom_gateway.text.directory import Tokenizers
from tokenloom_gateway.text.replicas import Replicas


class OwnWorkers:
    def __init__(self, dispatcher: Dispatcher):
        self.fingerprints: dict[str, str] = {}  # By model. Empty where the roles run apart.
        self._dispatcher = dispatcher

    def can_join(self, model: str) -> bool:
        """A worker finds its gateway through the queue."""
        return model in self.fingerprints and self._dispatcher.feeder.reachable

    def awaited(self, model: str) -> bool:
        registry = self._dispatcher.registry
        return self.can_join(model) and not registry.of_fingerprint(self.fingerprints[model])


class PatientDispatcher(Dispatcher):
    own_workers: OwnWorkers

    def _give_up(self, lane: Lane, reason: str) -> None:
        for model, fingerprint in self.own_workers.fingerprints.items():
            if self.feeder.lanes.get(fingerprint) is lane and self.own_workers.awaited(model):
                return
        super()._give_up(lane, reason)


class PatientCatalog(Catalog):
    own_workers: OwnWorkers

    async def wait_for_worker(self, model: str) -> None:
        while True:
            try:
                return await super().wait_for_worker(model)
            except RequestError as error:
                timed_out = error.code is grpc.StatusCode.UNAVAILABLE
                if not (timed_out and self.own_workers.can_join(model)):
                    raise

    async def route_to_any(self, model: str, fingerprint: str = "") -> Route:
        """A request that names the fingerprint of a restarting worker waits for it too."""
        for name, own in self.own_workers.fingerprints.items():
            if fingerprint == own and model in (name, ""):
                await self.wait_for_worker(name)
                break
        return await super().route_to_any(model, fingerprint)


class OwnTokenizers(Tokenizers):
    @property
    def replicas(self) -> Replicas:
        return self._replicas
