"""One request's stay with the scheduler."""

from __future__ import annotations

from gateway.engines.base import Engine, EngineRequest


class Ticket:
    """Stands for a request from its arrival until it leaves the queue or its engine."""

    __slots__ = ("engine", "hint", "owner", "request")

    def __init__(self, request: EngineRequest, owner: str, hint: str | None = None) -> None:
        self.request = request
        self.owner = owner
        """Whose share of the cache it uses."""
        self.hint = hint
        """The client's name for the run, if it gave one."""
        self.engine: Engine | None = None
        """None while it is held."""
