"""Who a request belongs to, and what they may use."""

from __future__ import annotations

from dataclasses import dataclass, field
from hashlib import sha256


@dataclass(frozen=True, slots=True, kw_only=True)
class Team:
    """Those who share their stored conversations, their cached prefixes and their limits.

    A key that is in no table of `--teams` is a team of its own. A changed file makes new `Team`
    objects, so whatever must outlast a change is kept under `owner`.
    """

    name: str
    """For labels and logs. It comes from the configuration, never from a client."""
    owner: str
    """A digest that names the team in stores and limits."""
    keys: frozenset[str] = field(default=frozenset(), repr=False)
    """The digests of the keys in its table. Each was the owner of what that key stored alone."""
    models: frozenset[str] | None = None
    """The names of the models and adapters that it may use. None means all."""
    tokens_per_minute: int | None = None
    requests_per_minute: int | None = None
    max_streams: int | None = None
    weight: float = 1.0
    """Its share of engines that are full, against the other teams' weights."""

    @property
    def has_rates(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute)

    @staticmethod
    def of_key(digest: str) -> Team:
        """The team of a key that stands alone, from the key's SHA-256 in hex."""
        return Team(name=f"key-{digest[:8]}", owner=digest)


def owner_of_team(name: str) -> str:
    """It depends on the name alone, so all replicas agree. Stores hold it: never change it.

    No key starts with white space, so this is no key's digest.
    """
    return sha256(f"\nteam {name}".encode()).hexdigest()


ANYONE = Team(name="", owner="")
"""The team of a request that needs no API key."""
