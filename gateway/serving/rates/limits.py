"""Lets a team's request in or refuses it, and charges for its output afterwards."""

from __future__ import annotations

import asyncio
import math

from gateway.errors import ApiError
from gateway.generation.job import Job
from gateway.serving.rates.allowance import Allowance, duration
from gateway.serving.rates.counting import Counting
from gateway.serving.rates.entries import Entry, SharedAllowances
from gateway.team import Team

RATE_HEADERS = (
    *(
        f"x-ratelimit-{figure}-{name}"
        for figure in ("limit", "remaining", "reset")
        for name in ("requests", "tokens")
    ),
    "retry-after-ms",
    "x-should-retry",
)
_COSTLY_BODY_BYTES = 16 << 10
_MARGIN_SECONDS = 0.005
"""Added to a wait, as clocks count in milliseconds."""


class OverRateError(ApiError):
    """A 429, with headers that say when to try again."""

    def __init__(self, code: str, message: str, headers: dict[str, str]) -> None:
        super().__init__(429, code, message)
        self.headers = headers


class Charge:
    """What one request has taken from its team's allowance."""

    __slots__ = ("_counting", "_entry", "_is_open", "_pending", "_refusal", "headers")

    def __init__(self, counting: Counting, entry: Entry) -> None:
        self.headers: dict[str, str] = {}
        """For its reply. They count its prompt, and not its output."""
        self._counting = counting
        self._entry = entry
        self._is_open = True
        self._refusal: OverRateError | None = None
        self._pending: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def take(self) -> None:
        """Raises if it does not fit."""
        self._counting.add(self._entry, self._on_decision)
        try:
            await self._pending
        except asyncio.CancelledError:
            if self.headers:  # Or it is given back when the decision comes.
                self.give_back()
            raise
        if self._refusal:
            refusal, self._refusal = self._refusal, None
            raise refusal

    def settle(self, output_tokens: int | None) -> None:
        """Add the output. None gives the prompt back.

        The request still counts, or nothing would limit those that engines refuse or break on.
        """
        self._close(0, -self._entry.tokens if output_tokens is None else output_tokens)

    def give_back(self) -> None:
        """For a request that never started. It does nothing to one that is settled."""
        self._close(-1, -self._entry.tokens)

    async def settled(self) -> None:
        """Return once every replica would see what `settle` added."""
        await self._pending

    def _close(self, requests: int, tokens: int) -> None:
        allowance, was_open, self._is_open = self._entry.allowance, self._is_open, False
        if was_open and (requests or (tokens and allowance.tokens.limit)):
            self._pending = asyncio.get_running_loop().create_future()
            self._counting.add(Entry(allowance, requests, tokens), self._wake)

    def _on_decision(self, is_taken: bool) -> None:
        allowance = self._entry.allowance
        if not is_taken:
            self._refusal = _too_soon(allowance, self._entry.tokens)
        elif self._pending.cancelled():
            self.give_back()
            return
        else:
            self.headers = allowance.headers()
        self._wake(is_taken)

    def _wake(self, is_taken: bool) -> None:
        if not self._pending.done():
            self._pending.set_result(None)


class RateLimits:
    """Call it only for a team that `has_rates`."""

    def __init__(self, store: str) -> None:
        """`store` is the value of `--store`."""
        self.counting = Counting(_open(store))
        self._allowances: dict[str, Allowance] = {}

    def refuse_early(self, team: Team, body_bytes: int) -> None:
        """Raise if a prompt that is costly to render has no chance. The store is not asked.

        Its length is not known yet, so the wait is for a prompt with a token for each byte.
        """
        if body_bytes >= _COSTLY_BODY_BYTES:
            allowance = self._allowance_of(team)
            if allowance.seconds_until_room(1):
                raise _too_soon(allowance, min(body_bytes, allowance.tokens.limit))

    async def admit(self, team: Team, job: Job) -> Charge:
        """Charge a request and its prompt, or raise. The result must be settled or given back."""
        allowance, tokens = self._allowance_of(team), job.given_tokens
        if 0 < (limit := allowance.tokens.limit) < tokens:
            message = (
                f"The prompt has {tokens} tokens, and this team may use {limit} a minute. "
                "Waiting will not help: send fewer, or ask for a higher tokens_per_minute."
            )
            headers = allowance.headers() | {"x-should-retry": "false"}
            raise OverRateError("prompt_over_rate_limit", message, headers)
        charge = Charge(self.counting, Entry(allowance, 1, tokens, is_admission=True))
        await charge.take()
        return charge

    def _allowance_of(self, team: Team) -> Allowance:
        now = asyncio.get_running_loop().time()
        if (allowance := self._allowances.get(team.owner)) is None:
            allowance = self._allowances[team.owner] = Allowance(team.owner, now)
        allowance.advance(now)
        allowance.set_limits(team)
        return allowance


def _open(store: str) -> SharedAllowances | None:
    if "://" not in store:
        return None
    from gateway.serving.rates.redis_allowances import RedisAllowances  # Slow to load.

    return RedisAllowances(store)


def _too_soon(allowance: Allowance, tokens: int) -> OverRateError:
    seconds = allowance.seconds_until_room(tokens)
    if seconds > allowance.requests.seconds_until_room(1):
        rate = f"{allowance.tokens.limit} tokens"
    else:
        rate = f"{allowance.requests.limit} requests"
    seconds += _MARGIN_SECONDS
    headers = allowance.headers() | {
        "retry-after": str(math.ceil(seconds)),
        "retry-after-ms": str(math.ceil(seconds * 1000)),
    }
    message = f"This team's limit of {rate} a minute is reached. Try again in {duration(seconds)}."
    return OverRateError("rate_limit_exceeded", message, headers)
