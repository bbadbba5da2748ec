"""The engines of one model, and the choice among them."""

from __future__ import annotations

from collections.abc import Collection

from gateway.engines.base import Engine, EngineRequest
from gateway.scheduling.routers import PrefixRouter, Router


class Pool:
    """The engines that serve one model. It chooses one of them for each request.

    `HealthChecks` decides which engines are in it.
    """

    def __init__(self, router: Router | None = None) -> None:
        self.ready: list[Engine] = []
        self.leaving: list[Engine] = []
        """Engines that take no new work, but still have streams."""
        self.expected: list[str] = []
        """The names of the engines that should be ready."""
        self._router = router or PrefixRouter()

    @property
    def adapters(self) -> list[str]:
        return sorted({adapter for engine in self.ready for adapter in engine.adapters})

    @property
    def weight_version(self) -> str | None:
        return self.ready[0].weight_version if self.ready else None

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

    def choose(self, engines: list[Engine], request: EngineRequest, affinity: str | None) -> Engine:
        if len(self.ready) == 1:
            return engines[0]
        trusted = [engine for engine in engines if not (engine.suspect.is_set() or engine.paused)]
        return self._router.choose(trusted or engines, request, affinity)
