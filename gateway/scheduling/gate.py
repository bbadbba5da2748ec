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

# These are shares of the cache.
_FILL = 0.85  # The rest is for histories to grow into.
_FILL_WITH_OTHERS = 0.6
_SMALL = 0.005
_OWED = (-0.05, 0.2)

_INTACT = 0.9
_SLACK_POWER = 8
_PAUSED = 0.8
_RECENT = 32  # requests


@dataclass(slots=True)
class Stay:
    """One request's time on an engine."""

    segment: Segment
    guess: Guess | None
    """None once it has been given to the `HitRecord`."""
    reserved: int
    """Tokens for its output."""
    since: float
    is_cold: bool
    has_begun: bool = False


class Gate:
    """Open, unless its engine is losing histories that holding others back would save."""

    def __init__(self, pauses: Pauses, *, may_hold: bool) -> None:
        self.cache = CacheModel()
        self.hits = HitRecord()
        self.capacity = 0
        """As the engine states it."""
        self.is_holding = False
        self._may_hold = may_hold
        self._pauses = pauses
        self._report: CacheReport | None = None
        self._is_reported_idle = False
        self._requests = self._prefilling = self._cold_prefilling = 0
        self._usual_length = self._usual_output = self._usual_seconds = 0.0
        self._prefill_share = 0.0
        """The part of recent time in which a request of ours has awaited its first id."""
        self.cold_seconds = 0.0
        """How long a prompt that is not cached usually takes to prefill, with none before it."""
        self._time = self._cold_ended = 0.0
        self._owed = 0.0
        """Tokens of history that the engine has computed again, less those held back for that."""

    @property
    def room(self) -> float:
        return self._limit - self.cache.working_set

    @property
    def wanted(self) -> float:
        """The working set, with idle histories counted by how often a prompt has one."""
        return self.cache.working_set - self.cache.idle_tokens() * (1 - self.hits.reuse)

    @property
    def _limit(self) -> float:
        return self.cache.capacity * (_FILL if self.hits.is_alone else _FILL_WITH_OTHERS)

    @property
    def is_prefilling_cold(self) -> bool:
        return bool(self._cold_prefilling)

    @property
    def is_idle(self) -> bool:
        return not self._requests and (self.hits.is_alone or self._is_reported_idle)

    @property
    def steers_by_reports(self) -> bool:
        """Whether only the engine's totals can tell it of a miss, so that they must be fresh."""
        return self.is_holding and not (self.hits.is_alone or self.hits.has_counts)

    def observe(self, report: CacheReport | None, has_queue: bool) -> None:
        hits = self.hits
        if report is not None and report is not self._report:
            self.capacity = report.capacity
            self._is_reported_idle = not report.requests
            lost = hits.read(report)
            if not hits.has_counts:
                self._owe(lost)
        self._report = report
        # Other replicas' turns fill the rest of the cache.
        self.cache.capacity = math.ceil(self.capacity * self._share * hits.usable)
        # Holding ends the losses, which is no reason to let the whole queue in.
        has_cause = hits.is_losing or (self.is_holding and has_queue)
        is_possible = self._may_hold and report is not None and self.capacity > 0
        self.is_holding = is_possible and has_cause and hits.can_gain

    def advance(self, now: float) -> None:
        """Call it before any question that depends on the time."""
        horizon = self._pauses.horizon * self._share
        kept = math.exp((self._time - now) / horizon) if horizon and now >= self._time else 0.0
        self._prefill_share += (1 - kept) * (bool(self._prefilling) - self._prefill_share)
        self._time = now
        self.cache.give_up_on(now - horizon)

    def is_cheap(self, ticket: Ticket, match: Match) -> bool:
        """Whether its history is cached, or so little is missing that it can do no harm."""
        is_history = match.is_next_turn or 2 * match.own > ticket.length
        is_cached = is_history and match.cached >= _INTACT * match.known
        return is_cached or ticket.length - match.cached <= _SMALL * self.capacity

    def lets_unknown_pass(self, ticket: Ticket, match: Match) -> bool:
        """With other replicas, a turn that seems evicted may have been kept in use by them.

        No replica can tell which. So each lets them pass, but stops one for each history's worth
        that the engine has had to compute again. That keeps in as many runs as fit.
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

    def room_for(self, owner: str, owners: int) -> float:
        """An owner may take its equal share, even if that evicts those who have more."""
        if not self.is_holding:
            return math.inf
        return max(self.room, self._limit / owners - self.cache.by_owner[owner])

    def has_slack(self) -> bool:
        """Whether the engine has time for one more long prefill, whatever that evicts.

        A prefill slows each request that is running. That matters little where runs spend nearly
        all of their time in pauses, and there a hold would cost more than a miss does.
        """
        if self.is_idle:
            return True
        cycle = (self._pauses.mean + self._usual_seconds) * self._share
        if self._cold_prefilling or cycle <= self._usual_seconds:
            return False
        paused = 1 - self._usual_seconds / cycle
        return (
            1 - (1 - self._prefill_share) ** (1 / self._share) <= (paused / _PAUSED) ** _SLACK_POWER
        )

    def start(self, ticket: Ticket, match: Match, now: float) -> Stay:
        self.advance(now)
        output, is_cold = self._output_of(ticket), not self.is_cheap(ticket, match)
        self._requests += 1
        self._prefilling += 1
        self._cold_prefilling += is_cold
        self._is_reported_idle = False
        segment = self.cache.enter(match, ticket.sketch, ticket.length, output, ticket.owner)
        shared = min(tokens_in(match.shared_bytes), match.cached)
        self._usual_length += (ticket.length - self._usual_length) / 8
        # A request that must queue for memory in the engine may lose its history there.
        requests = max(self._requests, self._report.requests if self._report else 0)
        must_queue = requests * self._usual_length > _FILL * self.capacity * self.hits.usable
        sure = shared if must_queue else match.cached
        guess = Guess(shared, sure, match.cached, match.known, ticket.length)
        return Stay(segment, guess, output, now, is_cold)

    def begin(self, stay: Stay, now: float) -> None:
        assert stay.guess is not None
        self._end_prefill(stay, now)
        if stay.is_cold:
            seconds = now - max(stay.since, self._cold_ended)
            self.cold_seconds += (seconds - self.cold_seconds) / 8
            self._cold_ended = now
        stay.has_begun = True
        self.hits.prefilled(int(stay.guess.length))
        if not self.hits.has_counts:
            self.hits.add(stay.guess, None)
            stay.guess = None

    def end(self, stay: Stay, now: float, output_tokens: int, cached_tokens: int | None) -> None:
        self._requests -= 1
        self.cache.leave(stay.segment, output_tokens - stay.reserved, now)
        if not stay.has_begun:
            self._end_prefill(stay, now)
            return
        self._usual_output += (output_tokens - self._usual_output) / _RECENT
        self._usual_seconds += (now - stay.since - self._usual_seconds) / _RECENT
        if cached_tokens is not None:
            self.hits.has_counts = True
            if stay.guess is not None:
                self.hits.add(stay.guess, cached_tokens)
                self._owe(max(stay.guess.known - cached_tokens, 0))

    @property
    def _share(self) -> float:
        return 1.0 if self.hits.is_alone else self.hits.own_share

    def _output_of(self, ticket: Ticket) -> int:
        return min(int(self._usual_output), ticket.request.sampling.max_tokens)

    def _end_prefill(self, stay: Stay, now: float) -> None:
        self.advance(now)
        self._prefilling -= 1
        self._cold_prefilling -= stay.is_cold

    def _owe(self, tokens: float) -> None:
        least, most = (share * self.capacity for share in _OWED)
        self._owed = min(max(self._owed + tokens, least), most)
