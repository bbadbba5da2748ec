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
"""From an attempt's start. A scan of a large store takes minutes, and usually finds nothing."""
_RETRY_SECONDS = 5
_HUNG_SECONDS = 0.5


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
        self._ever_joined: set[str] = set()
        self._left: set[str] = set()
        """Keys that stand alone again, and that the store may still lead to their team."""
        self._attempt: asyncio.Task[None] | None = None
        self._wait_until = 0.0
        self._has_failed = False
        self._is_hung = False
        """The last attempt was slow to fail, so nobody waits for the next."""
        self._retry: asyncio.TimerHandle | None = None

    def follow(self, members: Mapping[str, Team], lone: Collection[str]) -> None:
        """Take the digests of the keys that are in teams now, and of those that are not."""
        before, self._members = self._members, {key: team.owner for key, team in members.items()}
        were_lone, self._lone = self._lone, {*lone} - members.keys()
        self._store.stand_alone(newly_lone := self._lone - were_lone)
        self._left = (self._left | (newly_lone & self._ever_joined)) & self._lone
        self._ever_joined |= members.keys()
        joined = {key: owner for key, owner in self._members.items() if before.get(key) != owner}
        pending = joined | self._pending
        self._set_pending({key: owner for key, owner in pending.items() if key not in self._lone})
        self._start()

    async def wait(self, owner: str | None = None) -> None:
        """Call it before looking for what this team, or any, has stored. It seldom waits."""
        if self._waiting and (owner is None or owner in self._waiting):
            self._start()
            assert self._attempt is not None
            if (seconds := self._wait_until - asyncio.get_running_loop().time()) > 0:
                await asyncio.wait([self._attempt], timeout=seconds)

    async def close(self) -> None:
        self._set_pending({})
        self._left = set()
        if self._retry:
            self._retry.cancel()
        if self._attempt:
            self._attempt.cancel()
            await asyncio.wait([self._attempt])

    def _set_pending(self, pending: dict[str, str]) -> None:
        self._pending, self._waiting = pending, {*pending.values()}

    def _start(self) -> None:
        if (self._pending or self._left) and (self._attempt is None or self._attempt.done()):
            if self._retry:
                self._retry.cancel()
            now = asyncio.get_running_loop().time()
            self._wait_until = now if self._is_hung else now + _PATIENCE_SECONDS
            self._attempt = asyncio.create_task(self._hand_over(now))

    async def _hand_over(self, started: float) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._left or self._pending:
                if left := self._left:
                    await self._store.forget_heirs(left)
                    self._left = self._left - left
                if heirs := self._pending:
                    await self._store.hand_over(heirs)
                    self._set_pending({k: v for k, v in self._pending.items() if heirs.get(k) != v})
        except UnavailableError:
            if not self._has_failed:
                log.warning("What keys stored before they joined teams waits for the store.")
            self._has_failed, self._is_hung = True, loop.time() - started > _HUNG_SECONDS
            self._retry = loop.call_later(_RETRY_SECONDS, self._start)
        else:
            self._has_failed = self._is_hung = False
