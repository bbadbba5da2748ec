"""The engines of one model, and those of them that could take a request."""

from __future__ import annotations

from collections.abc import Callable, Collection

from gateway.engines.base import Engine, EngineRequest, Failure, Fault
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
        self.watchers: list[Callable[[], None]] = []
        """Each is called after an engine has joined, left, paused, resumed or changed weights."""

    @property
    def adapters(self) -> list[str]:
        return sorted({adapter for engine in self.ready for adapter in engine.adapters})

    @property
    def weight_version(self) -> str | None:
        return self.ready[0].weight_version if self.ready else None

    @property
    def is_paused(self) -> bool:
        """Whether a request that any engine could take has to wait."""
        return self.must_wait([engine for engine in self.ready if not engine.exited.done()])

    def on_change(self) -> None:
        for watcher in self.watchers:
            watcher()

    def add(self, engine: Engine) -> None:
        self.ready.append(engine)
        engine.on_change = self.on_change
        self.on_change()

    def remove(self, engine: Engine) -> None:
        self.ready.remove(engine)
        self.on_change()

    def candidates(self, request: EngineRequest, tried: Collection[Engine] = ()) -> list[Engine]:
        """The ready engines, paused or not, that have the request's adapter and are untried."""
        return [
            engine
            for engine in self.ready
            if not (engine in tried or engine.exited.done())
            and (request.adapter is None or request.adapter in engine.adapters)
        ]

    def is_pause(self, failure: Failure, engine: Engine | None) -> bool:
        """Whether that is all the failure means. An engine that has left will not resume."""
        if engine is None or engine not in self.ready:
            return False
        return failure.fault is Fault.UNAVAILABLE and (failure.is_pause or engine.paused)

    def must_wait(self, candidates: list[Engine]) -> bool:
        """Whether none of them runs, but an engine will once it has resumed or joined."""
        return all(engine.paused for engine in candidates) and bool(candidates or self.joining)


def trusted(engines: list[Engine]) -> list[Engine]:
    """Those that are not paused. Suspect ones are left out, unless that leaves none."""
    awake = [engine for engine in engines if not engine.paused]
    return [engine for engine in awake if not engine.suspect.is_set()] or awake
