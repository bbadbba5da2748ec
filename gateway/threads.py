"""Work on long texts, kept off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_OFF_LOOP_LETTERS = 4096
# The encoder keeps a 16 MB cache for each thread that has used it, so their number must not follow
# the machine's cores, as that of asyncio's own does.
_threads = ThreadPoolExecutor(4, "text")


async def run_in_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, work)


async def run_sized(letters: int, work: Callable[[], T]) -> T:
    """Use a thread for a long text. For a short one the thread would cost more than the work."""
    return await run_in_thread(work) if letters > _OFF_LOOP_LETTERS else work()
