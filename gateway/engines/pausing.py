"""Tells an `Engine` of a pause that the gateway asks its scheduler for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from gateway.engines.base import Engine
from gateway.engines.controls import ControlError


@contextmanager
def noting_pause(engine: Engine, *, clears_cache: bool) -> Iterator[None]:
    """It is noted first, as the requests that it aborts or refuses end before the call does."""
    was_paused = engine.paused
    engine.note_pause(True)
    try:
        yield
    except ControlError:
        engine.note_pause(was_paused)
        raise
    engine.note_pause(True)  # A health check may have overtaken the call.
    if clears_cache:
        engine.note_cache_reset()
