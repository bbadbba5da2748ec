"""What the scheduler knows of one engine, and whether a request may start there now."""

from __future__ import annotations

import math
from dataclasses import dataclass

from gateway.engines.base import CacheReport
from gateway.scheduling.cache import CacheModel, Match, Segment
from gateway.scheduling.hits import Guess, HitRecord
from gateway.scheduling.pauses import Pauses
from gateway.scheduling.sketch import tokens_in
from gateway.scheduling.ticket import Ticket
from gateway.scheduling.timing import Timing

_FILL = 0.85
"""The part of a cache that is given out. The rest is for histories to grow into."""
_FILL_WITH_OTHERS = 0.6
"""Less, since other replicas give out room too."""
_SMALL = 0.005
"""A request that lacks no more than this part of the cache is never held."""
_INTACT = 0.9
"""A history counts as cached while this part of it is."""
_OWED = (-0.05, 0.2)
"""Bounds on `Gate._owed`, as parts of the cache."""


@dataclass(slots=True)
class Stay:
    """One request's time on an engine."""

    segment: Segment
    guess: Guess
    reserved: int
    """Tokens for its output."""
    started: float
    is_cold: bool
    has_begun: bool = False
    awaits_count: bool = False


class Gate:
    """Open, unless its engine is losing histories that holding others back would save."""

    def __init__(self, pauses: Pauses, *, may_hold: bool) -> None:
        self.cache = CacheModel()
        self.hits = HitRecord()
        self.timing = Timing()
        self.capacity = 0
        """As the engine states it."""
        self.is_holding = False
        self._may_hold = may_hold
        self._cache_resets = 0
        self._pauses = pauses
        self._report: CacheReport | None = None
        self._is_reported_idle = False
        self._usual_length = self._usual_output = 0.0
        self._limit = 0.0
        """The most that the working set is filled to."""
        self._owed = 0.0
        """Tokens of history that the engine has computed again, less those held back for that."""

    @property
    def room(self) -> float:
        return self._limit - self.cache.working_set

    @property
    def takes_more_runs(self) -> bool:
        return not self.is_holding and self.cache.working_set < _FILL * self.cache.capacity

    @property
    def is_idle(self) -> bool:
        return not self.timing.requests and (self.hits.is_alone or self._is_reported_idle)

    @property
    def has_slack(self) -> bool:
        """Whether a request should go to the engine whatever that evicts."""
        return self.is_idle or self.timing.has_time_to_spare(self._pauses.mean, self.hits.share)

    @property
    def steers_by_reports(self) -> bool:
        """Whether only the engine's totals can tell it of a miss, so that they must be fresh."""
        return self.is_holding and not (self.hits.is_alone or self.hits.has_counts)

    def observe(self, report: CacheReport | None, has_queue: bool) -> None:
        """Read the engine's latest report, and decide whether to hold."""
        hits = self.hits
        if report is not None and report is not self._report:
            self.capacity = report.capacity
            self._is_reported_idle = not report.requests
            lost = hits.read(report)
            if not hits.has_counts:
                self._owe(lost)
        self._report = report
        # Other replicas' turns fill the rest of the cache.
        self.cache.capacity = math.ceil(self.capacity * hits.share * hits.usable)
        self._limit = self.cache.capacity * (_FILL if hits.is_alone else _FILL_WITH_OTHERS)
        # Holding ends the losses, which is no reason to let the whole queue in.
        has_cause = hits.is_losing or (self.is_holding and has_queue)
        is_possible = self._may_hold and report is not None and self.capacity > 0
        self.is_holding = is_possible and has_cause and hits.can_gain

    def follow(self, is_paused: bool, cache_resets: int, now: float) -> None:
        """Take the engine's state, which may have changed just now."""
        self.timing.advance(now, self._horizon)
        self.timing.note_pause(is_paused)
        if cache_resets != self._cache_resets:
            self._cache_resets = cache_resets
            self.cache.clear()

    def advance(self, now: float) -> None:
        """Call it before any question that depends on the time."""
        self.timing.advance(now, self._horizon)
        self.cache.give_up_on(now - self._horizon)

    def wanted_tokens(self) -> float:
        """This gateway's part of the working set, for operators.

        Idle histories count by how much of the traffic is reuse. Replicas all remember the same
        ones, so each counts its share.
        """
        counted = self.hits.reuse * self.hits.share
        return self.cache.working_set - self.cache.idle_tokens() * (1 - counted)

    def is_cheap(self, ticket: Ticket, match: Match) -> bool:
        """Whether its history is cached, or so little is missing that it can do no harm."""
        if ticket.length - match.cached <= _SMALL * self.capacity:
            return True
        is_history = match.is_next_turn or 2 * match.own > ticket.length
        return is_history and match.cached >= _INTACT * match.known

    def lets_unknown_pass(self, ticket: Ticket, match: Match) -> bool:
        """With other replicas, a turn that seems evicted may have been kept in use by them.

        No replica can tell which. So each lets them pass, but stops one for each history's worth
        that the engine has had to compute again. That keeps in about as many runs as fit.
        """
        if self.hits.is_alone:
            return False
        if not match.is_next_turn or self._owed < ticket.length / 2:
            return True
        self._owe(-ticket.length)
        return False

    def need(self, ticket: Ticket, match: Match) -> int:
        """The tokens that it would add to the working set."""
        return ticket.length - match.in_working_set + self._output_of(ticket)

    def room_for(self, owner: str, shares: float) -> float:
        """The tokens that an owner may add to a working set of so many shares like its own.

        It may take its share, even if that evicts those who have more.
        """
        return max(self.room, self._limit / shares - self.cache.by_owner[owner])

    def start(self, ticket: Ticket, match: Match, now: float) -> Stay:
        """No request may have started or ended here since `match` was made."""
        output, is_cold = self._output_of(ticket), not self.is_cheap(ticket, match)
        self.timing.advance(now, self._horizon)
        self.timing.start(is_cold)
        self._is_reported_idle = False
        self._usual_length += (ticket.length - self._usual_length) / 8
        segment = self.cache.enter(match, ticket.sketch, ticket.length, output, ticket.owner)
        return Stay(segment, self._guess(ticket, match), output, now, is_cold)

    def begin(self, stay: Stay, now: float) -> None:
        self.timing.advance(now, self._horizon)
        self.timing.end_prefill(stay.started, stay.is_cold, is_done=True)
        stay.has_begun = True
        stay.awaits_count = self.hits.prefilled(stay.guess)

    def end(self, stay: Stay, now: float, output_tokens: int, cached_tokens: int | None) -> None:
        self.timing.advance(now, self._horizon)
        self.cache.leave(stay.segment, stay.reserved, output_tokens, now)
        self.timing.end(stay.started)
        if not stay.has_begun:
            self.timing.end_prefill(stay.started, stay.is_cold, is_done=False)
            return
        self._usual_output += (output_tokens - self._usual_output) / 32
        self.hits.ended(stay.guess if stay.awaits_count else None, cached_tokens)
        if stay.awaits_count and cached_tokens is not None:
            self._owe(max(stay.guess.known - cached_tokens, 0))

    @property
    def _horizon(self) -> float:
        return self._pauses.horizon * self.hits.share

    def _guess(self, ticket: Ticket, match: Match) -> Guess:
        shared = min(tokens_in(match.shared_bytes), match.cached)
        # A request that must queue for memory in the engine may lose its history there.
        requests = max(self.timing.requests, self._report.requests if self._report else 0)
        must_queue = requests * self._usual_length > _FILL * self.capacity * self.hits.usable
        sure = shared if must_queue else match.cached
        return Guess(shared, sure, match.cached, match.known, ticket.length)

    def _output_of(self, ticket: Ticket) -> int:
        return min(int(self._usual_output), ticket.request.sampling.max_tokens)

    def _owe(self, tokens: float) -> None:
        least, most = _OWED
        self._owed = min(max(self._owed + tokens, least * self.capacity), most * self.capacity)
