"""Work on long texts, kept off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import TypeVar

T = TypeVar("T")

_OFF_LOOP_LETTERS = 4096
_HUGE_LETTERS = 1 << 20
# The encoder keeps a 16 MB cache for each thread that has used it, so their number must not follow
# the machine's cores, as that of asyncio's own does.
_threads = ThreadPoolExecutor(4, "text")
_huge = asyncio.Semaphore(2)  # These may take seconds, and must leave threads for the rest.


async def run_in_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, work)


async def run_sized(letters: int, work: Callable[[], T]) -> T:
    """Use a thread for a long text. For a short one the thread would cost more than the work."""
    if letters <= _OFF_LOOP_LETTERS:
        return work()
    async with _huge if letters > _HUGE_LETTERS else nullcontext():
        return await run_in_thread(work)
