"""The engines of one model, and those of them that could take a request."""

from __future__ import annotations

from collections.abc import Callable, Collection

from gateway.engines.base import Engine, EngineRequest
from gateway.scheduling.scheduler import Scheduler


class Pool:
    """The engines that serve one model. Its scheduler chooses one of them for each request.

    `HealthChecks` decides which engines are in it.
    """

    def __init__(self, scheduler: Scheduler | None = None) -> None:
        self.scheduler = scheduler or Scheduler()
        self.ready: list[Engine] = []
        self.joining: list[Engine] = []
        """Engines that are loading the pool's weights. With none ready, requests wait for them."""
        self.leaving: list[Engine] = []
        """Engines that take no new work, but still have streams."""
        self.expected: list[str] = []
        """The names of the engines that should be ready."""
        self.on_change: Callable[[], None] = lambda: None
        """Called after an engine has joined or left."""

    @property
    def adapters(self) -> list[str]:
        return sorted({adapter for engine in self.ready for adapter in engine.adapters})

    @property
    def weight_version(self) -> str | None:
        return self.ready[0].weight_version if self.ready else None

    def add(self, engine: Engine) -> None:
        self.ready.append(engine)
        self.on_change()

    def remove(self, engine: Engine) -> None:
        self.ready.remove(engine)
        self.on_change()

    def candidates(
        self, request: EngineRequest, tried: Collection[Engine], weights: str | None
    ) -> list[Engine]:
        """The ready engines that have the request's adapter and these weights, and are untried."""
        return [
            engine
            for engine in self.ready
            if not (engine in tried or engine.exited.done())
            and (request.adapter is None or request.adapter in engine.adapters)
            and engine.has_weights(weights)
        ]


def trusted(engines: list[Engine]) -> list[Engine]:
    """Those that are neither suspect nor paused, or all of them if that leaves none."""
    if len(engines) == 1:
        return engines
    usable = [engine for engine in engines if not (engine.suspect.is_set() or engine.paused)]
    return usable or engines
