"""How an engine's time is spent, as far as one gateway's requests show it."""

from __future__ import annotations

import math

_MOSTLY_PAUSED = 0.8
_STEEPNESS = 8


class Timing:
    """A cold request is one whose prefill is long, as its history is not cached."""

    def __init__(self) -> None:
        self.requests = self.cold_prefills = 0
        self.cold_seconds = 0.0
        """What a cold prefill usually takes, with none before it."""
        self._prefills = 0
        self._is_paused = False
        self._resumed = -math.inf
        self._usual_seconds = 0.0
        """From a request's start to its end."""
        self._prefilling = 0.0
        """The part of recent time in which some request has awaited its first id."""
        self._now = self._cold_ended = 0.0

    def advance(self, now: float, recent: float) -> None:
        """Call it before any other method. `recent` is how many seconds it should remember."""
        if self._is_paused:
            self._now = now
        elif now > self._now:
            kept = math.exp((self._now - now) / recent) if recent else 0.0
            self._prefilling += (1 - kept) * (bool(self._prefills) - self._prefilling)
            self._now = now

    def note_pause(self, is_paused: bool) -> None:
        if self._is_paused and not is_paused:
            self._resumed = self._now
        self._is_paused = is_paused

    def start(self, is_cold: bool) -> None:
        self.requests += 1
        self._prefills += 1
        self.cold_prefills += is_cold

    def end_prefill(self, started: float, is_cold: bool, *, is_done: bool) -> None:
        self._prefills -= 1
        self.cold_prefills -= is_cold
        if is_cold and is_done and self._is_timed(started):
            seconds = self._now - max(started, self._cold_ended)
            self.cold_seconds += (seconds - self.cold_seconds) / 8
            self._cold_ended = self._now

    def end(self, started: float) -> None:
        self.requests -= 1
        if self._is_timed(started):
            self._usual_seconds += (self._now - started - self._usual_seconds) / 32

    def _is_timed(self, started: float) -> bool:
        """A request that a pause has interrupted says nothing of the engine's speed."""
        return not self._is_paused and started >= self._resumed

    def has_time_to_spare(self, pause: float, own_share: float) -> bool:
        """Whether one more cold prefill costs less than holding its run back would.

        A prefill slows the requests that are running, and not the runs that are pausing. So where
        runs pause for four fifths of their time, the engine may prefill without a break. Where they
        pause for two thirds it may for a quarter of its time, and below half hardly at all.
        """
        # A replica sees one turn in several, so its pauses include the turns in between.
        cycle = (pause + self._usual_seconds) * own_share
        if self.cold_prefills or cycle <= self._usual_seconds:
            return False
        paused = 1 - self._usual_seconds / cycle
        prefilling = 1 - math.pow(1 - self._prefilling, 1 / own_share)
        return prefilling <= (paused / _MOSTLY_PAUSED) ** _STEEPNESS
