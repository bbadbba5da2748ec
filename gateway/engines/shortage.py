"""Tells the gateway's own lack of descriptors, ports or memory from an engine's failure."""

from __future__ import annotations

import errno
import socket

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


def is_own_shortage(error: BaseException) -> bool:
    """Whether `error` came from this machine's lack of something, and says nothing of the peer."""
    cause = getattr(error, "os_error", error)  # aiohttp wraps what `connect` raised.
    if isinstance(cause, socket.gaierror):
        # A resolver that cannot open its files may say that the name does not exist.
        try:
            socket.socket().close()
        except OSError as refusal:
            cause = refusal
    return isinstance(cause, OSError) and cause.errno in _SHORTAGES
