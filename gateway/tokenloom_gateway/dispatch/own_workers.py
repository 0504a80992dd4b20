"""The model workers that the gateway's own process restarts.

Such a worker comes back or the process ends, so waiting for it is not bound by the queue timeout.
"""

from tokenloom_gateway.dispatch.feeder import Feeder
from tokenloom_gateway.dispatch.lane import Lane
from tokenloom_gateway.dispatch.registry import Registry


class OwnWorkers:
    def __init__(self, feeder: Feeder, registry: Registry):
        self.fingerprints: dict[str, str] = {}  # By model. Empty where the roles run apart.
        self._feeder = feeder
        self._registry = registry

    def can_join(self, model: str) -> bool:
        """A worker finds its gateway through the queue."""
        return model in self.fingerprints and self._feeder.reachable

    def awaited(self, model: str) -> bool:
        return self.can_join(model) and not self._registry.of_fingerprint(self.fingerprints[model])

    def will_serve(self, lane: Lane) -> bool:
        return any(
            self._feeder.lanes.get(fingerprint) is lane and self.awaited(model)
            for model, fingerprint in self.fingerprints.items()
        )
