"""Hands on an aiohttp response's body from the socket's own callback.

Iterating over the body wakes a task for each token, which costs more than the token. So for the
length of one response this stands between the transport and aiohttp's protocol. aiohttp still does
all the parsing, and its connection goes back to its pool as usual.
"""

from __future__ import annotations

import asyncio
from typing import cast

import aiohttp


class BodyReader(asyncio.Protocol):
    __slots__ = ("_content", "_done", "_inner", "_transport")

    def on_body(self, data: bytes) -> None:
        raise NotImplementedError

    async def read(self, response: aiohttp.ClientResponse) -> None:
        """Return when the body or the connection has ended. Raise what `on_body` raises."""
        self._content = response.content
        while data := self._content.read_nowait():
            self.on_body(data)
        transport = response.connection and response.connection.transport
        if transport is None or self._content.is_eof():
            return
        self._transport = transport
        self._inner = cast(asyncio.Protocol, transport.get_protocol())
        self._done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        transport.set_protocol(self)
        try:
            await self._done
        finally:
            self._end()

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

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)
        self._end()

    def _end(self, error: Exception | None = None) -> None:
        if self._transport.get_protocol() is self:
            self._transport.set_protocol(self._inner)
        if self._done.done():
            return
        if error is None:
            self._done.set_result(None)
        else:
            self._done.set_exception(error)
