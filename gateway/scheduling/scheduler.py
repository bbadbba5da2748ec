"""Decides where each request goes, and when.

When more histories are live than a cache holds, each is evicted just before its next turn, and the
engine prefills everything. So a turn whose history is cached goes straight through, and one that
would evict others waits until an engine has room, or has time to spare, or until `max_hold` is up.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from gateway.engines.base import Engine
from gateway.scheduling.gate import Gate, Stay
from gateway.scheduling.pauses import Pauses
from gateway.scheduling.queue import HoldQueue
from gateway.scheduling.routing import Option, in_order
from gateway.scheduling.ticket import Ticket

# How far one decision looks for a request that fits, so that a long queue costs no more: it ranks
# the owners at the front, tries the best of those, and tries the first tickets of each.
_OWNERS_RANKED = 128
_OWNERS_TRIED = 8
_TICKETS_TRIED = 64
# This many of the oldest are let in early if need be, spaced by this many cold prefills' time.
_PACED = 8
_PACE = 1.25


class Figures(NamedTuple):
    """What operators see of a scheduler."""

    held: int
    working_set: int
    """Tokens of the requests that run or are held, and of the histories that are expected back."""
    capacity: int
    """Tokens that the caches hold, of the engines that state it."""


class Scheduler:
    """Routes and holds one pool's requests. It calls nothing back, and the time is passed in."""

    def __init__(
        self,
        max_hold: float = 0.0,
        *,
        follows_prefixes: bool = True,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """`weights` has the owners whose weight is not 1. It may change at any time."""
        self._weights = {} if weights is None else weights
        self._max_hold = max_hold
        self._follows_prefixes = follows_prefixes
        self._turn = 0
        self._pauses = Pauses()
        self._gates: dict[Engine, Gate] = {}
        self._queue = HoldQueue(max_hold)
        self._stays: dict[Ticket, tuple[Gate, Stay]] = {}

    @property
    def next_deadline(self) -> float | None:
        """When the oldest held request is due. None if nothing is held."""
        return self._queue.oldest.arrived + self._max_hold if self._queue else None

    def place(
        self, ticket: Ticket, engines: Sequence[Engine], now: float, *, may_wait: bool
    ) -> None:
        """Set the ticket's engine to one of `engines`, or hold it."""
        if not self._follows_prefixes:
            self._turn += 1
            engines = [engines[self._turn % len(engines)]]
        options = self._options(ticket, engines)
        best = max(options, key=lambda option: option.match.known).match
        if best.is_next_turn:
            self._pauses.add(now - best.last.last_used)
        options = in_order(ticket, options)
        _, gate, match, _ = first = options[0]
        if gate.is_cheap(ticket, match):
            self._start(ticket, first, now)
            return
        for each in options:
            self._bring_up_to_date(each.engine, now)
        if gate.lets_unknown_pass(ticket, match):
            self._start(ticket, first, now)
        elif option := self._fitting(ticket, options, takes_slack=not self._queue):
            self._start(ticket, option, now)
        elif may_wait:
            self._queue.add(ticket, now)
        else:
            self._start(ticket, _least_full(ticket, options), now)

    def release(
        self, engines: Sequence[Engine], now: float, *, at_once: bool = False
    ) -> Ticket | None:
        """The next held ticket that can go, or None. `engines` are all that are ready.

        Its engine is None if none of them has its adapter. With `at_once`, every ticket is due.
        """
        if not self._queue:
            return None
        ticket, option = self._queue.oldest, None
        if not engines or at_once or now >= ticket.arrived + self._max_hold:
            if options := self._options(ticket, _with_adapter(ticket, engines)):
                option = _least_full(ticket, in_order(ticket, options))
        elif found := self._next_to_go(engines, now):
            ticket, option = found
        elif (option := self._early(engines, now)) is None:
            return None
        self._queue.take(ticket)
        if option is not None:
            self._start(ticket, option, now)
        return ticket

    def begin(self, ticket: Ticket, now: float) -> None:
        """Its first id has come."""
        gate, stay = self._stays[ticket]
        gate.begin(stay, now)

    def end(
        self, ticket: Ticket, now: float, output_tokens: int, cached_tokens: int | None
    ) -> None:
        """It has left its engine or the queue, for any reason. Harmless if called again."""
        if ticket.serial:
            self._queue.withdraw(ticket, now)
        elif ticket in self._stays:
            gate, stay = self._stays.pop(ticket)
            gate.end(stay, now, output_tokens, cached_tokens)

    def observe(self, engines: Sequence[Engine], now: float) -> None:
        """Read the reports of all engines that are ready. Call it about once a second."""
        self._gates = {engine: self._gate(engine) for engine in engines}
        for engine, gate in self._gates.items():
            gate.advance(now)
            gate.observe(engine.cache_report(), bool(self._queue))

    def follow(self, engines: Sequence[Engine], now: float) -> None:
        """Call it when any of them may have paused, resumed or dropped its cache."""
        for engine in engines:
            self._gate(engine).follow(engine.paused, engine.cache_resets, now)

    def wants_report(self, engine: Engine) -> bool:
        """Whether a report each second may be too slow. Ask at each request's first id."""
        return engine in self._gates and self._gates[engine].steers_by_reports

    def figures(self) -> Figures:
        gates = [gate for gate in self._gates.values() if gate.capacity]
        capacity, own = sum(g.capacity for g in gates), sum(g.cache.capacity for g in gates)
        held = {ticket.sketch: ticket.need for ticket in self._queue}  # Equal prompts count once.
        wanted = sum(gate.wanted_tokens() for gate in gates) + sum(held.values())
        # Other replicas have the rest, in proportion.
        return Figures(len(self._queue), round(wanted * capacity / own) if own else 0, capacity)

    def _gate(self, engine: Engine) -> Gate:
        if (gate := self._gates.get(engine)) is None:
            gate = self._gates[engine] = Gate(self._pauses, may_hold=bool(self._max_hold))
        return gate

    def _options(self, ticket: Ticket, engines: Sequence[Engine]) -> list[Option]:
        sketch, length = ticket.sketch, ticket.length
        return [
            Option(engine, gate := self._gate(engine), gate.cache.match(sketch, length))
            for engine in engines
        ]

    def _bring_up_to_date(self, engine: Engine, now: float) -> Gate:
        gate = self._gate(engine)
        if gate.steers_by_reports:
            gate.observe(engine.cache_report(), bool(self._queue))
        gate.advance(now)
        return gate

    def _room_for(self, owner: str, gate: Gate) -> float:
        if not gate.is_holding:
            return math.inf
        weight = self._weights.get(owner, 1)
        total = max(
            self._weight_of(owners) + (0 if owner in owners else weight)
            for owners in (self._queue.lines, gate.cache.by_owner)
        )
        return gate.room_for(owner, total / weight)

    def _weight_of(self, owners: Mapping[str, object]) -> float:
        weights = self._weights
        return len(owners) + math.fsum(weights[each] - 1 for each in weights.keys() & owners.keys())

    def _fitting(
        self, ticket: Ticket, options: list[Option], *, takes_slack: bool
    ) -> Option | None:
        """The first engine that the ticket can go to. It also notes what the ticket waits for."""
        needs = [option.gate.need(ticket, option.match) for option in options]
        ticket.need, ticket.wanted = min(needs), [option.engine for option in options]
        for option, need in zip(options, needs, strict=True):
            if need <= self._room_for(ticket.owner, option.gate):
                return option
        return next((o for o in options if takes_slack and o.gate.has_slack), None)

    def _next_to_go(
        self, engines: Sequence[Engine], now: float
    ) -> tuple[Ticket, Option | None] | None:
        """Owners with the least cached for their weight choose first.

        A small prompt may pass a large one.
        """
        gates = {engine: self._bring_up_to_date(engine, now) for engine in engines}
        with_slack = {engine for engine, gate in gates.items() if gate.has_slack}

        def rank(line: list[Ticket]) -> tuple[float, float]:
            owner = line[0].owner
            usage = sum(gate.cache.by_owner[owner] for gate in gates.values())
            return usage / self._weights.get(owner, 1), line[0].arrived

        ranked = islice(self._queue.lines.values(), _OWNERS_RANKED)
        lines = heapq.nsmallest(_OWNERS_TRIED, ranked, key=rank)
        for line in lines:
            room = {engine: self._room_for(line[0].owner, gate) for engine, gate in gates.items()}
            room.update(dict.fromkeys(with_slack, math.inf))
            most = max(room.values())
            for ticket in line[:_TICKETS_TRIED]:
                # What a ticket needs changes with the caches. Only the first is asked every time.
                if ticket is line[0] or (
                    ticket.need <= most
                    and any(ticket.need <= room.get(engine, 0) for engine in ticket.wanted)
                ):
                    options = self._options(ticket, _with_adapter(ticket, engines))
                    if not options:
                        return ticket, None
                    if option := self._now_fitting(ticket, options):
                        return ticket, option
        # An engine with nothing to do also takes a run that belongs elsewhere.
        if idle := [engine for engine, gate in gates.items() if gate.is_idle]:
            adapters = {None, *(adapter for engine in idle for adapter in engine.adapters)}
            for ticket in chain(lines[0], self._queue):
                if ticket.request.adapter in adapters:
                    return ticket, self._options(ticket, _with_adapter(ticket, idle))[0]
        return None

    def _early(self, engines: Sequence[Engine], now: float) -> Option | None:
        """Where the oldest goes now, if several are about to be due together.

        Or their prefills would form one queue in the engine, with every cached turn behind it.
        """
        slowest = max(self._gates[engine].timing.cold_seconds for engine in engines)
        spacing = _PACE * slowest / len(engines)
        left = [ticket.arrived + self._max_hold - now for ticket in islice(self._queue, _PACED)]
        if all(place * spacing <= seconds for place, seconds in enumerate(left)):
            return None
        ticket = self._queue.oldest
        options = in_order(ticket, self._options(ticket, _with_adapter(ticket, engines)))
        free = [option for option in options if not option.gate.timing.cold_prefills]
        return _least_full(ticket, free) if free else None

    def _now_fitting(self, ticket: Ticket, options: list[Option]) -> Option | None:
        """Another choice of its prompt may have gone first, and brought the history with it."""
        options = in_order(ticket, options)
        if options[0].gate.is_cheap(ticket, options[0].match):
            return options[0]
        return self._fitting(ticket, options, takes_slack=True)

    def _start(self, ticket: Ticket, option: Option, now: float) -> None:
        ticket.engine = option.engine
        stay = option.gate.start(ticket, option.match, now)
        stay.segment.is_diverted |= option.is_diverted
        self._stays[ticket] = option.gate, stay


def _with_adapter(ticket: Ticket, engines: Sequence[Engine]) -> Sequence[Engine]:
    adapter = ticket.request.adapter
    return engines if adapter is None else [e for e in engines if adapter in e.adapters]


def _least_full(ticket: Ticket, options: list[Option]) -> Option:
    return max(options, key=lambda o: o.gate.room - o.gate.need(ticket, o.match))
