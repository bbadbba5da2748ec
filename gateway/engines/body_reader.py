"""Hands on an aiohttp response's body from the socket's own callback.

Iterating over the body wakes a task for each token, which costs more than the token. So for the
length of one response this stands between the transport and aiohttp's handler. aiohttp still does
all the parsing, and its connection goes back to its pool as usual.
"""

from __future__ import annotations

import asyncio
from typing import cast

import aiohttp

from gateway.pacing import take_turn

_LONG_READ = 1 << 14
_TAIL_SECONDS = 1.0
_CLOSE_SECONDS = 5e-5  # What the event loop and aiohttp spend later on a closed connection.


class BodyReader(asyncio.Protocol):
    """Reads one response. A subclass takes its bytes in `on_body`."""

    __slots__ = ("_content", "_done", "_inner", "_is_cut", "_tail_timer", "_transport")

    def __init__(self) -> None:
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tail_timer: asyncio.TimerHandle | None = None
        self._is_cut = False

    def on_body(self, data: bytes) -> None:
        raise NotImplementedError

    def expect_end(self) -> None:
        """Nothing more is wanted. Wait only briefly for the end that frees the connection."""
        if self._tail_timer is None:
            self._tail_timer = asyncio.get_running_loop().call_later(_TAIL_SECONDS, self._settle)

    async def read(self, response: aiohttp.ClientResponse) -> None:
        """Return when the body or the connection has ended. Raise what `on_body` raises."""
        try:
            await self._read(response)
        finally:
            if self._tail_timer is not None:
                self._tail_timer.cancel()

    async def _read(self, response: aiohttp.ClientResponse) -> None:
        self._content = response.content
        while data := self._content.read_nowait():
            self.on_body(data)
        transport = response.connection and response.connection.transport
        if transport is None or self._content.is_eof():
            return
        self._transport = transport
        self._inner = cast(asyncio.Protocol, transport.get_protocol())
        transport.set_protocol(self)
        try:
            await self._done
            if self._is_cut:
                await take_turn(_CLOSE_SECONDS)
        finally:
            self._end()
            if self._is_cut:
                transport.close()

    def data_received(self, data: bytes) -> None:
        content = self._content
        try:
            self._inner.data_received(data)
            while body := content.read_nowait():  # Reading may resume a parser that had paused.
                self.on_body(body)
        except Exception as error:
            self._end(error)
        if content.is_eof():
            self._end()
        elif len(data) > _LONG_READ:  # Or the event loop reads megabytes from this socket in a row.
            self._transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_on)

    def _read_on(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def eof_received(self) -> bool:
        """A server that dies ends all its connections at once, so each is closed in its turn."""
        self._is_cut = True
        self._settle()
        return self._transport.can_write_eof()  # TLS cannot stay half open.

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)
        self._end()

    def _end(self, error: Exception | None = None) -> None:
        if self._transport.get_protocol() is self:
            self._transport.set_protocol(self._inner)
        self._settle(error)

    def _settle(self, error: Exception | None = None) -> None:
        if self._done.done():
            return
        if error is None:
            self._done.set_result(None)
        else:
            self._done.set_exception(error)
