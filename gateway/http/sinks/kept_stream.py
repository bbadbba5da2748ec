"""A stream that outlives its connection: a sink that keeps events, and readers that come and go."""

from __future__ import annotations

import asyncio
import secrets
from typing import Protocol

from gateway.errors import ApiError, BadRequestError, disconnected
from gateway.generation.generation import Generation
from gateway.generation.job import Update
from gateway.http import chunk_writer
from gateway.http.accounting import Accounting
from gateway.http.exchange import Exchange
from gateway.http.sinks.event_log import EventLog
from gateway.http.sinks.stream_headers import HeaderGate, start_stream
from gateway.http.step_queue import queue_step
from gateway.http.watching import WatchConnection
from gateway.serving.encoding import ReplyEncoder
from gateway.serving.long_values import MARK

_MAX_READERS = 8
_STREAM_OVERHEAD = 4096
_PIECE_BYTES = 64 << 10


class StreamKeeper(Protocol):
    """What a kept stream needs of `ResumableStreams`, which holds all and limits their memory."""

    accounting: Accounting
    tag: str
    """What the ids of this replica's streams start with."""

    def add(self, stream: KeptStream) -> None: ...

    def remove(self, stream: KeptStream) -> None: ...

    def grow(self, stream: KeptStream, size: int) -> None: ...

    def mark_delivered(self, stream: KeptStream) -> None: ...


class KeptStream:
    """The sink of a resumable stream. It keeps the events, and any connection may read them.

    Its request is counted and logged when the generation ends, whoever reads it.
    """

    def __init__(
        self,
        keeper: StreamKeeper,
        exchange: Exchange,
        generation: Generation,
        encoder: ReplyEncoder,
    ) -> None:
        self.id = keeper.tag + secrets.token_urlsafe(24)
        self.owner = exchange.owner
        self.encoder = encoder
        self.events = EventLog()
        self.readers: list[KeptStreamReader] = []
        self.is_opening = True
        self.unread_for = 0.0
        self.has_ended = False
        self.error: ApiError | None = None
        self.keeper = keeper
        self._request: Exchange | None = exchange
        self._gate = HeaderGate(generation.job)
        self._generation = generation

    @property
    def size(self) -> int:
        return _STREAM_OVERHEAD + self.events.size

    async def open(self, exchange: Exchange) -> None:
        """Until the client has the address, a disconnect aborts as it does for any stream."""
        try:
            with WatchConnection(exchange, lambda: self._generation.end(disconnected())):
                self.keeper.add(self)
                await self._generation.start(self)
                await self._gate.wait()
                exchange.check_connected()
        except BaseException:
            self.discard(disconnected())
            raise
        self.is_opening = False
        exchange.outlives_reply = not self.has_ended

    async def read(self, exchange: Exchange, after: int, headers: dict[str, str]) -> None:
        if after > self.events.count:
            raise BadRequestError("Last-Event-ID is past the stream's last event.")
        if after < self.events.dropped:
            raise _gone()
        exchange.connection.transport.is_trusted = True
        if len(self.readers) >= _MAX_READERS:  # The oldest is likely a connection that died unseen.
            self.readers.pop(0).exchange.connection.transport.abort()
        reader = KeptStreamReader(self, exchange, after)
        self.readers.append(reader)
        try:
            await reader.run(headers)
        finally:
            if reader in self.readers:
                self.readers.remove(reader)
            self.unread_for = 0

    def discard(self, error: ApiError) -> None:
        self._generation.end(error)
        self.keeper.remove(self)

    def update(self, update: Update) -> None:
        self._add(self.encoder.event(update))
        self._gate.heard(update.index)

    def close(self, error: ApiError | None) -> None:
        self.has_ended, self.error = True, error
        usage = self._generation.usage()
        assert self._request is not None
        request, self._request = self._request, None
        request.usage = usage
        if not self.is_opening:
            request.outcome = error.code if error else "ok"
            request.release()
            self.keeper.accounting.account(request)
        self._add(self.encoder.ending(usage, error))
        self._gate.ended(error)
        asyncio.get_running_loop().call_soon(self._generation.dispose)  # Only events are kept.

    def tick(self, now: float) -> None:
        for reader in self.readers:
            reader.keep_alive(now)

    def _add(self, event: bytes) -> None:
        if MARK in event:
            event = b"".join(self.encoder.long_values.fill_in(event))
        if event:
            events, before = self.events, self.events.size
            event = events.add(event)
            for reader in self.readers:
                reader.on_event(event, events.count)
            self.keeper.grow(self, events.size - before)


class KeptStreamReader:
    """Sends a stream's events to one connection: new ones at once, and old ones piece by piece."""

    def __init__(self, stream: KeptStream, exchange: Exchange, after: int) -> None:
        self.exchange = exchange
        self._stream = stream
        self._writer = exchange.connection.writer
        self._sent = after
        self._is_waiting = True
        """For its headers to go, or for its turn to send the next piece."""
        self._done: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()

    async def run(self, headers: dict[str, str]) -> None:
        exchange = self.exchange
        try:
            with WatchConnection(exchange, self.on_disconnect, self.on_writable):
                await start_stream(exchange, headers)
                self._wait_for_turn()
                error = await self._done
        finally:
            self.on_disconnect()
        if cause := error or self._stream.error:
            exchange.outcome = cause.code
        await exchange.end(self._stream.encoder.ending({}, error) if error else b"")

    def keep_alive(self, now: float) -> None:
        is_idle = not (self._is_waiting or self._done.done())
        if is_idle and self._writer.is_quiet(now, self.exchange.limits.keep_alive):
            self._writer.send_chunk(chunk_writer.KEEP_ALIVE_COMMENT)

    def on_event(self, event: bytes, number: int) -> None:
        """A reader that is up to date needs no search of the log."""
        is_held = self._is_waiting or self._writer.is_full or self._done.done()
        if number == self._sent + 1 and not (is_held or self._stream.has_ended):
            self._sent = number
            self._writer.send_chunk(event)
        else:
            self.on_writable()

    def on_writable(self) -> None:
        events = self._stream.events
        if self._is_waiting or self._writer.is_full or self._done.done():
            return
        if self._sent < events.dropped:
            self._done.set_result(_gone())
            return
        if self._sent < events.count:
            piece, self._sent = events.read(self._sent, _PIECE_BYTES)
            self._writer.send_chunk(piece)
        if self._sent < events.count:
            self._wait_for_turn()
        elif self._stream.has_ended:
            self._stream.keeper.mark_delivered(self._stream)
            self._done.set_result(None)

    def on_disconnect(self) -> None:
        if not self._done.done():
            self._done.set_result(disconnected())

    def _wait_for_turn(self) -> None:
        self._is_waiting = True
        queue_step(self._use_turn)

    def _use_turn(self) -> None:
        self._is_waiting = False
        self.on_writable()
        chunk_writer.flush()  # Or the next piece would not know that the socket is full.


def _gone() -> ApiError:
    return ApiError(410, "events_dropped", "Those events are no longer kept. Use resume_from.")
