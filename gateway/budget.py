"""One limit on the memory that all requests in flight may hold."""

from __future__ import annotations

from collections import Counter

from gateway.errors import UnavailableError

BYTES_PER_ENCODED_ID = 8
"""In a list from the tokenizer, whose equal ids are one object."""

_LARGE_SHARE = 512
"""A request is large once it holds more than the budget divided by this."""


class Budget:
    """Counts the bytes of bodies, of their parsed values and of replies that wait to be sent.

    Large requests stop at half of the budget, so that small ones always find room.
    Where there are several teams, one team may hold three quarters of what all may.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.held = 0
        self.in_sockets = 0
        """What connections have buffered. The server's clock measures it."""
        self._team_limit: float = capacity
        self._by_owner: Counter[str] = Counter()

    def share_among(self, teams: int) -> None:
        self._team_limit = self.capacity * (0.75 if teams > 1 else 1)

    def take(self, owner: str, size: int, already_held: int = 0) -> None:
        """Count `size` more bytes for a request, or raise a 503 if there is no room for them."""
        is_large = (already_held + size) * _LARGE_SHARE > self.capacity
        share = 0.5 if is_large else 1
        if (
            self.held + self.in_sockets + size > self.capacity * share
            or self._by_owner[owner] + size > self._team_limit * share
        ):
            message = "The server has no memory to spare for this request. Try again shortly."
            raise UnavailableError("overloaded", message)
        self.held += size
        self._by_owner[owner] += size

    def give_back(self, owner: str, size: int) -> None:
        self.held -= size
        self._by_owner[owner] -= size
