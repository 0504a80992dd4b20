"""How a model worker meets the rest of the deployment. None of it changes an answer."""

from dataclasses import dataclass

from tokenloom.runtime.trust import ANYONE, Trust


@dataclass(frozen=True)
class ServingSettings:
    host: str = "127.0.0.1"
    health_port: int | None = None
    drain_timeout: float = 25.0
    step_timeout: float | None = None  # None: see Watchdog.
    trust: Trust = ANYONE
