"""Applies entries in the store while it answers, and in this replica while it does not.

One call is under way at a time, with all the entries that came during the last. So they keep their
order, and under load many requests share a round trip.
"""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from gateway.serving.rates.allowance import Allowance
from gateway.serving.rates.entries import Entry, Result, SharedAllowances

log = logging.getLogger(__name__)

ANSWER_SECONDS = 1
"""The longest that a call may take. It is what the first requests of an outage wait.

Connecting, which may need DNS, TLS and the script, has only the longer limits of `RedisLink`.
"""
RETRY_SECONDS = 0.5
_ENTRIES_AT_ONCE = 256

Listener = Callable[[bool], None]
"""Hears whether an entry was taken, while its allowance shows the result."""


class Counting:
    """Each entry is applied once, and its listener always hears."""

    def __init__(self, store: SharedAllowances | None) -> None:
        self.has_lost_store = False
        self._store = store
        self._waiting: deque[tuple[Entry, Listener]] = deque()
        self._untold: set[Allowance] = set()
        """Those that have changed while the store was lost."""
        self._task: asyncio.Task[None] | None = None

    def connect(self) -> None:
        """Reach the store before a request needs it."""
        if self._store and self._task is None:
            self._task = asyncio.create_task(self._run(self._store, is_first=True))

    def add(self, entry: Entry, listener: Listener) -> None:
        """With no store to ask, `listener` is called before this returns."""
        if self._store is None or self.has_lost_store:
            self._apply_alone(entry, listener)
            return
        self._waiting.append((entry, listener))
        if self._task is None:
            self.connect()
        elif self._task.done():
            self._task = asyncio.create_task(self._run(self._store))

    async def close(self) -> None:
        """The output of the last streams is still charged, if the store answers."""
        if self._task:
            await asyncio.wait([self._task], timeout=0 if self.has_lost_store else ANSWER_SECONDS)
            while self._task.cancel():  # `wait_for`, in Redis's library, can swallow one.
                await asyncio.wait([self._task], timeout=RETRY_SECONDS)
        if self._store:
            await self._store.close()

    def _apply_alone(self, entry: Entry, listener: Listener) -> None:
        entry.allowance.advance(asyncio.get_running_loop().time())
        self._untold.add(entry.allowance)
        listener(entry.apply_alone())

    async def _run(self, store: SharedAllowances, *, is_first: bool = False) -> None:
        waiting = self._waiting
        if is_first:
            try:
                await store.apply([])
            except Exception as error:
                await self._do_without(store, error)
        while waiting:
            batch = [waiting.popleft() for _ in range(min(len(waiting), _ENTRIES_AT_ONCE))]
            try:
                results = await _call(store, [entry for entry, _ in batch])
            except Exception as error:  # Whatever it is, requests wait for an answer.
                waiting.extendleft(reversed(batch))
                await self._do_without(store, error)
                continue
            now = asyncio.get_running_loop().time()
            for (entry, listener), result in zip(batch, results, strict=True):
                allowance = entry.allowance
                allowance.advance(now)
                allowance.requests.used, allowance.tokens.used = result.requests, result.tokens
                allowance.is_ahead = False
                listener(result.is_taken)

    async def _do_without(self, store: SharedAllowances, error: Exception) -> None:
        """Return once the store works again, and has heard what was used meanwhile."""
        cause = str(error) or f"No answer in {ANSWER_SECONDS} s."
        log.warning("This replica now enforces rates alone, as the store failed: %s", cause)
        self.has_lost_store = True
        while self._waiting:
            self._apply_alone(*self._waiting.popleft())
        while self.has_lost_store:
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(Exception):
                await store.apply([])  # To connect.
                await _call(store, [Entry(allowance, 0, 0) for allowance in self._untold])
                self.has_lost_store = False
        self._untold.clear()
        log.info("Rates are enforced through the store again.")


async def _call(store: SharedAllowances, entries: list[Entry]) -> list[Result]:
    now = asyncio.get_running_loop().time()
    for entry in entries:
        entry.allowance.advance(now)
    async with asyncio.timeout(ANSWER_SECONDS):
        return await store.apply(entries)
