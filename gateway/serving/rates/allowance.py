"""One team's two buckets. No I/O, and the time is passed in. `allowance.lua` has the same rules.

A bucket holds a minute's worth, and drains evenly. A request is let in if its cost fits in both.
Output is added whether or not it fits, so a bucket may be overfull, and then takes longer to drain.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from gateway.team import Team

MINUTE = 60


@dataclass(slots=True)
class Bucket:
    """`used` of a minute's `limit`. A limit of 0 is none, and counts nothing."""

    limit: int
    used: float = 0.0

    def drain(self, seconds: float) -> None:
        self.used = max(self.used - seconds * self.limit / MINUTE, 0.0)

    def set_limit(self, limit: int) -> None:
        """What was within the old limit is no debt under a lower one."""
        if limit < self.limit:
            self.used = min(self.used, limit * max(self.used / self.limit, 1))
        self.limit = limit

    def add(self, cost: int) -> None:
        if self.limit:
            self.used = max(self.used + cost, 0.0)

    def seconds_until_room(self, cost: int) -> float:
        if not self.limit:
            return 0.0
        return max(self.used + cost - self.limit, 0.0) * MINUTE / self.limit


class Allowance:
    """What this replica knows of a team's use. With a store, that is the store's last word."""

    __slots__ = ("_at", "is_ahead", "owner", "requests", "tokens")

    def __init__(self, owner: str, now: float) -> None:
        self.owner = owner
        self.requests = Bucket(0)
        self.tokens = Bucket(0)
        self.is_ahead = False
        """It has counted something that the store may not know of."""
        self._at = now

    def advance(self, now: float) -> None:
        seconds, self._at = now - self._at, now
        self.requests.drain(seconds)
        self.tokens.drain(seconds)

    def set_limits(self, team: Team) -> None:
        self.requests.set_limit(team.requests_per_minute or 0)
        self.tokens.set_limit(team.tokens_per_minute or 0)

    def add(self, requests: int, tokens: int) -> None:
        self.requests.add(requests)
        self.tokens.add(tokens)

    def seconds_until_room(self, tokens: int) -> float:
        """For one request with a prompt of this length."""
        return max(self.requests.seconds_until_room(1), self.tokens.seconds_until_room(tokens))

    def headers(self) -> dict[str, str]:
        """OpenAI's, for each limit that the team has."""
        headers = {}
        for name, bucket in (("requests", self.requests), ("tokens", self.tokens)):
            if limit := bucket.limit:
                headers[f"x-ratelimit-limit-{name}"] = str(limit)
                headers[f"x-ratelimit-remaining-{name}"] = str(max(int(limit - bucket.used), 0))
                headers[f"x-ratelimit-reset-{name}"] = duration(bucket.used * MINUTE / limit)
        return headers


def duration(seconds: float) -> str:
    """As OpenAI writes one, rounded up: `20ms`, `7s`, `6m0s`."""
    if (milliseconds := math.ceil(seconds * 1000)) < 1000:
        return f"{milliseconds}ms" if milliseconds else "0s"
    minutes, rest = divmod(math.ceil(seconds), MINUTE)
    return f"{minutes}m{rest}s" if minutes else f"{rest}s"
