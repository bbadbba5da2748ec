"""Giving back the memory that loading a model leaves behind."""

from __future__ import annotations

import ctypes
import gc

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def settle_memory() -> None:
    """Give back what loading freed, and keep what it left out of every later collection."""
    gc.collect()
    gc.freeze()
    return_freed_memory()


def return_freed_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def map_large_buffers() -> None:
    """Give each buffer of over 1 MiB pages of its own, which go back as soon as it is freed.

    glibc would keep those of up to 32 MiB in its heap. There, bodies that grow side by side are
    copied again and again, and their holes go back all at once, which holds the loop.
    """
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 1 << 20)
        set_option(_M_TRIM_THRESHOLD, 16 << 20)  # Or the first would pin it at 128 KiB.
