"""Shares the event loop between requests, so that streams are served between their slices of work.

All requests together get one short slice in each pass of the loop. A coroutine whose work could be
long calls `take_turn` between its pieces, and waits there once the slice is used up.

`gateway.http.step_queue` does the same for socket callbacks, which have no task and cannot await.
The two keep separate shares, so that requests with long work cannot keep new requests from being
read, and a flood of input cannot starve the requests that are under way.
"""

from __future__ import annotations

import asyncio
import ctypes
from functools import lru_cache
from time import monotonic

_LONG_LIST = 1024
_SLICE_SECONDS = 0.01


class _Slice:
    """The time that requests may use in the present pass of one event loop."""

    def __init__(self) -> None:
        self.ends: float | None = None
        """None until the first work of this pass of the loop."""
        self.queue = asyncio.Lock()

    def has_room(self) -> bool:
        if self.ends is None:
            self.ends = monotonic() + _SLICE_SECONDS
            asyncio.get_running_loop().call_soon(self._reset)
            return True
        return monotonic() < self.ends

    def _reset(self) -> None:
        self.ends = None


@lru_cache(1)
def _slice_of(loop: asyncio.AbstractEventLoop) -> _Slice:
    return _Slice()


def has_turn() -> bool:
    """For a callback, which cannot wait, and whose work will be asked for again."""
    return _slice_of(asyncio.get_running_loop()).has_room()


async def take_turn(deferred_seconds: float = 0.0) -> None:
    """Return at once, unless requests have had their share of this pass of the loop.

    `deferred_seconds` estimates work that the caller has left to the loop, which no clock has seen.
    """
    shared = _slice_of(asyncio.get_running_loop())
    if shared.ends is not None:
        shared.ends -= deferred_seconds
    if not shared.has_room():
        async with shared.queue:
            while not shared.has_room():
                await asyncio.sleep(0)


def hide_from_collector(token_ids: list[int]) -> None:
    """Spare the garbage collector a long list of ids, which can be part of no cycle.

    A collection visits each item of each list, so many long prompts would make it hold the loop.
    """
    if len(token_ids) > _LONG_LIST:
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(token_ids))
