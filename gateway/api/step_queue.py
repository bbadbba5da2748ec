"""A queue for work that comes in small steps, of which a client can cause any number.

All such steps share a few milliseconds of each pass of the event loop. However many clients cause
them, every stream is served between one pass and the next.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

_SECONDS_A_PASS = 0.003

_steps: deque[Callable[[], object]] = deque()


def queue_step(step: Callable[[], object]) -> None:
    """Call `step` soon, after the steps that already wait."""
    if not _steps:
        asyncio.get_running_loop().call_soon(_run)
    _steps.append(step)


def _run() -> None:
    deadline = monotonic() + _SECONDS_A_PASS
    try:
        while _steps and monotonic() < deadline:
            try:
                _steps[0]()  # Still queued, so that a step which it adds starts no second run.
            finally:
                _steps.popleft()
    finally:
        if _steps:
            asyncio.get_running_loop().call_soon(_run)
