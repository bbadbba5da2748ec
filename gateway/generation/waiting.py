"""Keeps requests while every engine that could take them is paused, or is still joining.

This is no hold of the scheduler's. It has no deadline, as a pause lasts for as long as its trainer
wants, and it ends with the pause, or when no engine is left to wait for.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gateway.errors import ApiError, internal_error
from gateway.pacing import take_turn

log = logging.getLogger(__name__)


class Waiter(Protocol):
    """Whoever lets a request be held, and is told what becomes of it."""

    def hold_began(self) -> None: ...

    def hold_ended(self, seconds: float) -> None:
        """The request has gone to an engine, or has been taken back."""

    def end(self, error: ApiError) -> None:
        """The request cannot go to any engine. This must lead to `Dispatcher.end`."""


class Wait(NamedTuple):
    """One request's wait."""

    waiter: Waiter
    must_last: Callable[[], bool]
    go_on: Callable[[], None]
    """Starts the request, or raises the error that ends it."""
    seconds_to_start: float


class WaitingRoom:
    """Starts its requests in the order in which they came, from a task of its own."""

    def __init__(self) -> None:
        self._waits: dict[object, tuple[Wait, float]] = {}
        self._has_news = False
        self._releasing: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._waits)

    def add(self, key: object, wait: Wait) -> None:
        self._waits[key] = wait, asyncio.get_running_loop().time()
        wait.waiter.hold_began()

    def remove(self, key: object) -> None:
        """Harmless if it is not waiting."""
        if found := self._waits.pop(key, None):
            wait, since = found
            wait.waiter.hold_ended(asyncio.get_running_loop().time() - since)

    def wake(self) -> None:
        """An engine has changed, so look at each request again."""
        self._has_news = True
        if self._waits and (self._releasing is None or self._releasing.done()):
            self._releasing = asyncio.create_task(self._release())

    async def _release(self) -> None:
        while self._has_news:
            self._has_news = False
            for key in list(self._waits):
                await take_turn()
                if (found := self._waits.get(key)) and not found[0].must_last():
                    self.remove(key)
                    _go_on(found[0])
                    await take_turn(found[0].seconds_to_start)


def _go_on(wait: Wait) -> None:
    try:
        wait.go_on()
    except ApiError as error:
        wait.waiter.end(error)
    except Exception:
        log.exception("A request that waited could not be started.")
        wait.waiter.end(internal_error())
