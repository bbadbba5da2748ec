"""Decides whether a job may start, and knows all that have started and not ended."""

from __future__ import annotations

from collections import Counter
from typing import Protocol

from gateway.errors import ApiError, BadRequestError, UnavailableError, draining
from gateway.generation.job import Job
from gateway.team import Team


class RunningGeneration(Protocol):
    """A generation that has started, as the server's clock and a drain use it."""

    def tick(self, now: float) -> None: ...

    def end(self, error: ApiError) -> None: ...


class Admission:
    """Limits the streams of all models together, and those of each team. A choice is one stream."""

    def __init__(self, max_streams: int, max_streams_per_team: int | None = None) -> None:
        self.streams = 0
        self.running: set[RunningGeneration] = set()
        self.draining = False
        self._max_streams = max_streams
        self._by_owner: Counter[str] = Counter()
        self._given_limit = self._default_limit = max_streams_per_team
        """For a team with no `max_streams`."""

    def share_among(self, teams: int) -> None:
        kept_for_others = self._max_streams // 8 if teams > 1 else 0
        fair_limit = self._max_streams - kept_for_others if kept_for_others else None
        self._default_limit = self._given_limit or fair_limit

    @property
    def max_choices(self) -> int:
        """The most that one request could ever be admitted with."""
        return self._max_streams

    def admit(self, team: Team, job: Job) -> None:
        """Take a stream for each of the job's choices, or raise. `release` gives them back."""
        if self.draining:
            raise draining()
        owner, streams = team.owner, len(job.requests)
        limit = team.max_streams or self._default_limit
        if limit is not None and self._by_owner[owner] + streams > limit:
            raise _too_many(streams, limit)
        if self.streams + streams > self._max_streams:
            raise UnavailableError("overloaded", "The server has all the streams that it takes.")
        self._by_owner[owner] += streams
        self.streams += streams

    def release(self, owner: str, streams: int) -> None:
        self._by_owner[owner] -= streams
        self.streams -= streams

    def tick(self, now: float) -> None:
        for generation in list(self.running):
            generation.tick(now)

    def end_all(self, error: ApiError) -> None:
        for generation in list(self.running):
            generation.end(error)


def _too_many(streams: int, limit: int) -> ApiError:
    message = f"This key's team may have {limit} streams at once."
    if streams <= limit:
        return ApiError(429, "too_many_streams", message)
    return BadRequestError(f"{message} So ask for at most {limit} choices: prompts times n.", "n")
