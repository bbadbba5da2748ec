"""One request's stay with the scheduler."""

from __future__ import annotations

from collections.abc import Sequence

from gateway.engines.base import Engine, EngineRequest
from gateway.scheduling.sketch import sketch_of


class Ticket:
    """Stands for a request from its arrival until it leaves the queue or its engine."""

    __slots__ = (
        "arrived",
        "engine",
        "hint",
        "length",
        "need",
        "owner",
        "request",
        "serial",
        "sketch",
        "wanted",
    )

    def __init__(self, request: EngineRequest, owner: str, hint: str | None = None) -> None:
        self.request = request
        self.owner = owner
        """Whose share of the cache it uses."""
        self.hint = hint
        """The client's name for the run, if it gave one."""
        self.engine: Engine | None = None
        """None while it is held."""
        self.length = len(request.prompt)
        self.sketch = sketch_of(request)
        self.arrived = 0.0
        """For a retry, when the first attempt did."""
        self.serial = 0
        """Its number in the queue, or 0 if it is not there."""
        self.need = 0
        """The tokens that it would add to a working set, when that was last worked out."""
        self.wanted: Sequence[Engine] = ()
        """The engines that it would then have gone to."""
