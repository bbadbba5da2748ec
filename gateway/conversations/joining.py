"""Gives a team what its keys stored while they stood alone.

When a key joins, all that it owns is renamed to the team. So a request looks in one place however
many keys its team has, and nothing depends on the key any more: it may be revoked, or go to another
team. The store also sends to the team what still comes in the key's name, from a request that was
under way or from a replica that has yet to read the change.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Mapping

from gateway.conversations.stores import Store
from gateway.errors import UnavailableError
from gateway.team import Team

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5
_RETRY_SECONDS = 5


class Joining:
    """Has the store hand over each key's belongings, until that has succeeded once."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._members: dict[str, str] = {}
        self._lone: set[str] = set()
        self._pending: dict[str, str] = {}
        """From a key's digest to the owner of the first team that it joined."""
        self._waiting: set[str] = set()
        """The values of `_pending`."""
        self._attempt: asyncio.Task[None] | None = None
        self._retry: asyncio.TimerHandle | None = None

    def follow(self, members: Mapping[str, Team], lone: Collection[str]) -> None:
        """Take the digests of the keys that are in teams now, and of those that are not."""
        before, self._members = self._members, {key: team.owner for key, team in members.items()}
        were_lone, self._lone = self._lone, {*lone} - members.keys()
        self._store.stand_alone(self._lone - were_lone)
        joined = {key: owner for key, owner in self._members.items() if before.get(key) != owner}
        pending = joined | self._pending
        self._set_pending({key: owner for key, owner in pending.items() if key not in self._lone})
        self._start()

    async def wait(self, owner: str | None = None) -> None:
        """Call it before looking for what this team, or any, has stored. It seldom waits."""
        if self._waiting and (owner is None or owner in self._waiting):
            self._start()
            assert self._attempt is not None
            await asyncio.wait([self._attempt], timeout=_PATIENCE_SECONDS)

    async def close(self) -> None:
        self._set_pending({})
        if self._retry:
            self._retry.cancel()
        if self._attempt:
            self._attempt.cancel()
            await asyncio.wait([self._attempt])

    def _set_pending(self, pending: dict[str, str]) -> None:
        self._pending, self._waiting = pending, {*pending.values()}

    def _start(self) -> None:
        if self._pending and (self._attempt is None or self._attempt.done()):
            if self._retry:
                self._retry.cancel()
            self._attempt = asyncio.create_task(self._hand_over())

    async def _hand_over(self) -> None:
        try:
            while heirs := self._pending:
                await self._store.hand_over(heirs)
                self._set_pending({k: v for k, v in self._pending.items() if heirs.get(k) != v})
        except UnavailableError:
            log.warning("What keys stored before they joined teams waits for the store.")
            self._retry = asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._start)
