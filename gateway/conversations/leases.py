"""Leases tell all replicas which background replies still run, and let any of them cancel one.

The replica that runs a reply renews its lease. One that has lapsed is never taken again, so all
replicas agree that its reply is lost, even if the one that ran it comes back.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

LEASE_SECONDS = 15

LeaseState = Literal["held", "cancelled", "lapsed"]


class Leases:
    """Those of a store that no other replica shares, where nothing needs to be told.

    A shared store has a subclass, whose every method may raise an `UnavailableError`.
    """

    async def take(self, name: str) -> None:
        """Hold a new lease for `LEASE_SECONDS`."""

    async def renew(self, names: Sequence[str]) -> list[LeaseState]:
        return ["held"] * len(names)

    async def release(self, name: str) -> None:
        """Call this once the reply's end is stored."""

    async def is_held(self, name: str) -> bool:
        """Ask only about a reply that this replica does not run."""
        return False

    async def cancel(self, name: str) -> None:
        """Its holder hears of this when it next renews."""
