"""What a model's engines should serve, as one record that every replica of a gateway can read."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from msgspec.structs import replace


class Checkpoint(msgspec.Struct, frozen=True):
    """One version of a model's weights."""

    version: str
    path: str | None = None
    """None if they reached the engines some other way, so that we cannot load them again."""


class Wanted(msgspec.Struct, frozen=True, kw_only=True):
    """A shared store holds this, and another release may read it. Add fields with defaults."""

    serial: int = 0
    """Of two records, the one with the higher serial is the newer."""
    first_root: str | None = None
    """The folder whose weights are called `default`."""
    current: Checkpoint | None = None
    """None until any weights get a name."""
    loading: Checkpoint | None = None
    """An update that has begun. If the lock is free, its replica died, and another finishes it."""
    earlier: list[str] = []
    """The versions of the last few updates, and those that engines had when a run ended."""
    behind: list[str] = []
    """Engines that failed or missed an update, whatever version they say that they have."""
    has_trainer: bool = False
    """Whether one has called a gateway in this run, and not only its engines."""
    adapters: dict[str, str] = {}
    """The path of each adapter that was loaded through a gateway."""
    adapter_holders: list[str] = []
    """Engines that have missed no load of an adapter."""


class Board:
    """The record of a gateway that shares no store. A shared one has a subclass.

    Only `locked` raises if that store is down. The record here then stands until it is back.
    """

    def __init__(self) -> None:
        self.wanted = Wanted()
        self._lock = asyncio.Lock()

    async def sync(self) -> None:
        """Exchange records with the store, so that both have the newer one."""

    async def change(self, **fields: Any) -> None:
        """Call this inside `locked`."""
        if (changed := replace(self.wanted, **fields)) != self.wanted:
            self.wanted = replace(changed, serial=changed.serial + 1)
            await self.sync()

    @asynccontextmanager
    async def locked(self, *, needs_store: bool = False) -> AsyncIterator[None]:
        """Nobody else changes the engines meanwhile, and `wanted` is up to date.

        While the store is down that holds for this replica alone, unless `needs_store` is set.
        """
        async with self._lock:
            yield

    async def close(self) -> None:
        return
