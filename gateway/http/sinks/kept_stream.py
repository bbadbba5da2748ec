"""A stream that outlives its connection: events that are kept, and readers that come and go."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Mapping
from typing import Protocol

from gateway.errors import ApiError, BadRequestError, disconnected
from gateway.generation.generation import Generation
from gateway.http import chunk_writer
from gateway.http.exchange import Exchange
from gateway.http.sinks.event_log import EventLog
from gateway.http.sinks.stream_headers import start_stream
from gateway.http.step_queue import queue_step
from gateway.http.watching import WatchConnection

_MAX_READERS = 8
_STREAM_OVERHEAD = 4096
_PIECE_BYTES = 64 << 10


class StreamKeeper(Protocol):
    """What a kept stream needs of `ResumableStreams`, which holds all and limits their memory."""

    tag: str
    """What the ids of this replica's streams start with."""

    def add(self, stream: KeptStream) -> None: ...

    def remove(self, stream: KeptStream) -> None: ...

    def grow(self, stream: KeptStream, size: int) -> None: ...

    def mark_delivered(self, stream: KeptStream) -> None: ...


class KeptStream:
    """A generation's events, which any connection may read. A subclass is its sink."""

    most_memory = 1 / 16
    """The part of `--resume-bytes` that its events may take."""
    least_seconds = 0.0
    """How long it is kept with no reader, if that is more than `--resume-timeout`."""
    past_the_end: tuple[str, str | None] = ("Last-Event-ID is past the stream's last event.", None)
    """The error's message, and the parameter at fault."""
    when_dropped = "Those events are no longer kept. Use resume_from."

    def __init__(self, keeper: StreamKeeper, owner: str, generation: Generation) -> None:
        self.id = keeper.tag + secrets.token_urlsafe(24)
        """Whoever knows it may read the stream."""
        self.owner = owner
        self.events = EventLog()
        self.readers: list[KeptStreamReader] = []
        self.may_expire = False
        self.unread_for = 0.0
        self.has_ended = False
        """Its last event has been added, or is about to be."""
        self.unnumbered = 0
        """How many of its last events have no number, so that no reader can start after them."""
        self.error: ApiError | None = None
        self.keeper = keeper
        self._generation = generation

    @property
    def size(self) -> int:
        return _STREAM_OVERHEAD + self.events.size

    async def read(self, exchange: Exchange, after: int, headers: Mapping[str, str]) -> None:
        """Send all but the first `after` events, and return when the last has gone."""
        if after > self.events.count - self.unnumbered:
            raise BadRequestError(*self.past_the_end)
        if after < self.events.dropped:
            raise self.gone()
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

    def gone(self) -> ApiError:
        return ApiError(410, "events_dropped", self.when_dropped)

    def parting_events(self, error: ApiError) -> bytes:
        """What one reader is told if it cannot go on. This may raise, to reset its connection."""
        raise NotImplementedError

    def _keep(self, event: bytes) -> None:
        events, before = self.events, self.events.size
        events.add(event)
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

    async def run(self, headers: Mapping[str, str]) -> None:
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
        await exchange.end(self._stream.parting_events(error) if error else b"")

    def is_quiet(self, now: float) -> bool:
        """Whether it needs a keep-alive."""
        is_idle = not (self._is_waiting or self._done.done())
        return is_idle and self._writer.is_quiet(now, self.exchange.limits.keep_alive)

    def send_comment(self) -> None:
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
            self._done.set_result(self._stream.gone())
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
