"""Decides where each request goes, and when."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from gateway.engines.base import Engine
from gateway.scheduling.routers import PrefixRouter, RoundRobinRouter
from gateway.scheduling.ticket import Ticket


class Figures(NamedTuple):
    """What operators see of a scheduler."""

    held: int
    working_set: int
    """Tokens of the requests that run or are held, and of the histories that are expected back."""
    capacity: int
    """Tokens that the caches hold, of the engines that state it."""


class Scheduler:
    """Routes and holds one pool's requests. It calls nothing back, and the time is passed in."""

    def __init__(self, max_hold: float = 0.0, *, follows_prefixes: bool = True) -> None:
        self._router = PrefixRouter() if follows_prefixes else RoundRobinRouter()
        self._held: deque[Ticket] = deque()

    @property
    def next_deadline(self) -> float | None:
        """When the oldest held request is due. None if nothing is held."""
        return None

    def place(
        self, ticket: Ticket, engines: Sequence[Engine], now: float, *, may_wait: bool
    ) -> None:
        """Set the ticket's engine to one of `engines`, or hold it."""
        ticket.engine = self._router.choose(engines, ticket.request, ticket.hint)

    def release(
        self, engines: Sequence[Engine], now: float, *, at_once: bool = False
    ) -> Ticket | None:
        """The next held ticket that can go, or None. `engines` are all that are ready.

        Its engine is None if none of them has its adapter. With `at_once`, every ticket is due.
        """
        return None

    def begin(self, ticket: Ticket, now: float) -> None:
        """Its first id has come."""

    def end(
        self, ticket: Ticket, now: float, output_tokens: int, cached_tokens: int | None
    ) -> None:
        """It has left its engine or the queue, for any reason. Harmless if called again."""

    def observe(self, engines: Sequence[Engine], now: float) -> None:
        """Read the reports of all engines that are ready. Call it about once a second."""

    def figures(self) -> Figures:
        return Figures(0, 0, 0)
