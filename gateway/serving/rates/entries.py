"""A change to a team's allowance, and what a store must do with one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from gateway.serving.rates.allowance import Allowance


class Entry(NamedTuple):
    """A cost to add. A refund is a negative one."""

    allowance: Allowance
    requests: int
    tokens: int
    is_admission: bool = False
    """Add it only if it fits."""

    def apply_alone(self) -> bool:
        """Whether it was taken."""
        allowance = self.allowance
        allowance.is_ahead = True
        if self.is_admission and allowance.seconds_until_room(self.tokens):
            return False
        allowance.add(self.requests, self.tokens)
        return True


class Result(NamedTuple):
    """What became of an entry, and what its team has then used."""

    is_taken: bool
    requests: float
    tokens: float


class SharedAllowances(Protocol):
    """The allowances that all replicas count in. A call raises if the store fails."""

    async def apply(self, entries: Sequence[Entry]) -> list[Result]:
        """In order, with no other replica's entry between them. There may be none."""

    async def close(self) -> None: ...
