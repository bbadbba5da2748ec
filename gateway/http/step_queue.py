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
"""For the queue, and as much again for steps that run at once."""

_steps: deque[Callable[[], object]] = deque()
_deadline = 0.0
_spent: float | None = None
"""Seconds of this pass that `run_step` has used. None before its first."""


def run_step(step: Callable[[], object]) -> None:
    """Call `step` now, unless such steps have had their share of this pass. Then queue it."""
    global _spent
    if _spent is None:
        _spent = 0.0
        asyncio.get_running_loop().call_soon(_begin_pass)
    if _spent > _SECONDS_A_PASS:
        queue_step(step)
    else:
        started = monotonic()
        step()
        _spent += monotonic() - started


def queue_step(step: Callable[[], object]) -> None:
    """Call `step` soon, after the steps that already wait."""
    if not _steps:
        asyncio.get_running_loop().call_soon(_run)
    _steps.append(step)


def charge(seconds: float) -> None:
    """For a queued step that leaves the loop work which no clock here would see."""
    global _deadline
    _deadline -= seconds


def _begin_pass() -> None:
    global _spent
    _spent = None


def _run() -> None:
    global _deadline
    _deadline = monotonic() + _SECONDS_A_PASS
    try:
        while _steps and monotonic() < _deadline:
            try:
                _steps[0]()  # Still queued, so that a step which it adds starts no second run.
            finally:
                _steps.popleft()
    finally:
        if _steps:
            asyncio.get_running_loop().call_soon(_run)
