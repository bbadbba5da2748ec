"""Giving back the memory that loading a model leaves behind."""

from __future__ import annotations

import ctypes
import gc


def settle_memory() -> None:
    """Give back what loading freed, and keep what it left out of every later collection."""
    gc.collect()
    gc.freeze()
    return_freed_memory()


def return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
