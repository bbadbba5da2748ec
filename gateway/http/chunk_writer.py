"""The writing end of a client's connection, as the step loop sees it."""

from __future__ import annotations

import asyncio
from time import monotonic

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

_unsent: list[tuple[asyncio.WriteTransport, bytes]] = []


class ChunkWriter:
    """Writes a stream's chunks to one connection, without waiting and without ASGI.

    It is small on purpose, since each token has to fetch it from memory.
    """

    __slots__ = ("_has_sent", "_quiet_since", "_transport", "is_closed", "is_full")

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self._has_sent = False
        self._quiet_since = 0.0
        self.is_closed = False
        self.is_full = False
        """The client is not taking what we write."""

    def send_chunk(self, data: bytes) -> None:
        """Add to a chunked response that has started. This never waits.

        A step's chunks are written in one run, as soon as the step is done. Entering the kernel
        between one stream and the next costs a tenth more.
        """
        self._has_sent = True
        if not _unsent:
            asyncio.get_running_loop().call_soon(flush)
        _unsent.append((self._transport, b"%x\r\n%b\r\n" % (len(data), data)))

    def begin_stream(self) -> None:
        self._has_sent, self._quiet_since = False, monotonic()

    def is_quiet(self, now: float, interval: float) -> bool:
        """Whether the stream needs a keep-alive. A clock calls this, and no token."""
        if self._has_sent:
            self._has_sent, self._quiet_since = False, now
        elif not self.is_full and now - self._quiet_since >= interval:
            self._quiet_since = now
            return True
        return False


class UnframedWriter(ChunkWriter):
    """For HTTP/1.0, which has no chunks. A class of its own, so that no token pays for a test."""

    __slots__ = ()

    def send_chunk(self, data: bytes) -> None:
        self._has_sent = True
        if not _unsent:
            asyncio.get_running_loop().call_soon(flush)
        _unsent.append((self._transport, data))


def flush() -> None:
    """Write the chunks that all writers have queued."""
    for transport, chunk in _unsent:
        try:  # noqa: SIM105 (contextlib.suppress would cost two calls a token)
            transport.write(chunk)
        except RuntimeError:  # uvloop has closed it, and will say so in a moment.
            pass
    _unsent.clear()
