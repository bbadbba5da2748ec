"""All that is in flight in this process, and the limits on it."""

from __future__ import annotations

from collections import Counter

from gateway.errors import ApiError, UnavailableError, draining
from gateway.generation.generation import Generation
from gateway.scheduling.pool import Pool
from gateway.serving.metrics import Metrics
from gateway.settings import Settings


class Admission:
    def __init__(self, settings: Settings, pool: Pool, metrics: Metrics) -> None:
        self.settings = settings
        self.pool = pool
        self.metrics = metrics
        self.active: set[Generation] = set()
        self.draining = False
        self._by_owner: Counter[str] = Counter()
        kept_for_others = settings.max_streams // 8 if settings.has_several_keys else 0
        self._key_limit = settings.max_streams_per_key
        if self._key_limit is None and kept_for_others:
            self._key_limit = settings.max_streams - kept_for_others

    @property
    def max_choices(self) -> int:
        """The most that one request could ever be admitted with."""
        return min(self.settings.max_streams, self._key_limit or 2**31)

    def admit(self, owner: str, streams: int) -> None:
        if self.draining:
            raise draining()
        limit = self._key_limit
        if limit is not None and self._by_owner[owner] + streams > limit:
            raise ApiError(429, "too_many_streams", f"A key may have {limit} streams at once.")
        if self.metrics.streams + streams > self.settings.max_streams:
            raise UnavailableError("overloaded", "The server has all the streams that it takes.")
        self._by_owner[owner] += streams
        self.metrics.streams += streams

    def release(self, owner: str, streams: int) -> None:
        self._by_owner[owner] -= streams
        self.metrics.streams -= streams

    def tick(self, now: float) -> None:
        for generation in list(self.active):
            generation.tick(now)

    def end_all(self, error: ApiError) -> None:
        for generation in list(self.active):
            generation.end(error)
