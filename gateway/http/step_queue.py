"""Shares the event loop between callbacks, of which clients can cause any number.

A step here is one short call, such as parsing a piece of a socket's input. It is not an engine's
step. All steps share a few milliseconds of each pass of the loop, so that every stream is served
between one pass and the next.

`gateway.pacing` does the same for coroutines. A socket's callback cannot await, and a task for each
would cost more than the step, so these wait in a plain queue with a share of its own.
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
    """Take time off this pass's share, for work that a queued step leaves the loop to do later."""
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
