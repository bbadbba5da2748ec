"""The requests that are held, in the order in which they are offered a place."""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator

from gateway.scheduling.ticket import Ticket

_PLACES_KEPT = 1 << 14


def _by_age(ticket: Ticket) -> tuple[float, int]:
    return ticket.arrived, ticket.serial


def _by_turn(ticket: Ticket) -> tuple[int, float, int]:
    return ticket.request.priority, ticket.arrived, ticket.serial


def _identity(ticket: Ticket) -> int:
    return hash((ticket.owner, ticket.length, ticket.sketch))


class HoldQueue:
    """A line for each owner: the lowest `priority` first, as in vLLM, and then the oldest."""

    def __init__(self, max_hold: float) -> None:
        self.lines: dict[str, list[Ticket]] = {}
        """An owner with no ticket has no line. One whose ticket leaves goes to the back."""
        self._max_hold = max_hold
        self._by_age: list[Ticket] = []
        self._serials = itertools.count(1)
        self._places: OrderedDict[int, tuple[float, float]] = OrderedDict()
        """Of requests whose clients gave up: when they arrived, and when they left."""

    def __len__(self) -> int:
        return len(self._by_age)

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._by_age)

    @property
    def oldest(self) -> Ticket:
        return self._by_age[0]

    def add(self, ticket: Ticket, now: float) -> None:
        """A retry gets its first attempt's place, so a client with a short timeout gets in."""
        arrived, left = self._places.get(_identity(ticket), (now, now))
        ticket.arrived = arrived if now - left < self._max_hold else now
        ticket.serial = next(self._serials)
        insort(self._by_age, ticket, key=_by_age)
        insort(self.lines.setdefault(ticket.owner, []), ticket, key=_by_turn)

    def take(self, ticket: Ticket) -> None:
        """Its wait is over."""
        line = self.lines.pop(ticket.owner)
        del line[bisect_left(line, _by_turn(ticket), key=_by_turn)]
        if line:
            self.lines[ticket.owner] = line
        del self._by_age[bisect_left(self._by_age, _by_age(ticket), key=_by_age)]
        ticket.serial = 0
        self._places.pop(_identity(ticket), None)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """Its client has left."""
        self.take(ticket)
        self._places[_identity(ticket)] = ticket.arrived, now
        if len(self._places) > _PLACES_KEPT:
            self._places.popitem(last=False)
