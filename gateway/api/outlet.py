"""The writing end of a client's connection, as the step loop sees it."""

from __future__ import annotations

import asyncio

_unsent: list[tuple[asyncio.WriteTransport, bytes]] = []


class Outlet:
    """Small on purpose, since each token has to fetch it from memory."""

    __slots__ = ("_transport", "has_sent", "is_closed", "is_full")

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self.has_sent = False
        """Set by each chunk. Whoever watches for silence clears it."""
        self.is_closed = False
        self.is_full = False
        """The client is not taking what we write."""

    def send_chunk(self, data: bytes) -> None:
        """Add to a chunked response that has started. This never waits.

        A step's chunks are written in one run as soon as the step is done, in the same turn of the
        event loop. Entering the kernel between one stream and the next costs a tenth more.
        """
        self.has_sent = True
        if not _unsent:
            asyncio.get_running_loop().call_soon(flush)
        _unsent.append((self._transport, b"%x\r\n%b\r\n" % (len(data), data)))


def flush() -> None:
    for transport, chunk in _unsent:
        try:  # noqa: SIM105 (contextlib.suppress would cost two calls a token)
            transport.write(chunk)
        except RuntimeError:  # uvloop has closed it, and will say so in a moment.
            pass
    _unsent.clear()
