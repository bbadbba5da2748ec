"""Streams that outlive their connection: a sink that keeps events, and readers that come and go."""

from __future__ import annotations

import asyncio
import math
import secrets
import zlib
from collections import deque
from itertools import islice
from time import monotonic

from gateway.api.exchange import Exchange, disconnected
from gateway.api.replies import Opening, make_generation, start_stream
from gateway.api.wire import WireFormat
from gateway.errors import ApiError, BadRequestError, UnavailableError
from gateway.generation.job import Job, Update
from gateway.settings import Settings

_EVENT_OVERHEAD = 48  # bytes of Python objects around an event
_STREAM_OVERHEAD = 4096
_MAX_READERS = 8


def replica_tag(address: str) -> str:
    """What a stream's id starts with. It lets another replica find the holder."""
    return f"{zlib.crc32(address.strip('[]').encode()):08x}"


class ResumableStreams:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tag = replica_tag(settings.replica_address or "")
        self.streams: dict[str, KeptStream] = {}
        self.size = 0

    @property
    def awaits_readers(self) -> bool:
        return not all(stream.was_delivered for stream in self.streams.values())

    async def answer(self, exchange: Exchange, job: Job, wire: WireFormat) -> None:
        self._make_room()
        stream = KeptStream(self, exchange, job, wire)
        await stream.open(exchange)
        await stream.read(exchange, 0, {"location": f"/v1/streams/{stream.id}"})

    def tick(self, now: float) -> None:
        for stream in list(self.streams.values()):
            if not stream.readers and now - stream.unread_since > self.settings.resume_timeout:
                stream.discard(disconnected())

    def _make_room(self) -> None:
        """A stream that was sent to its end is kept only in case its last events were lost."""
        limit = self.settings.resume_bytes * 0.75  # The rest is for open streams to grow.
        if self.size >= limit:
            for stream in list(self.streams.values()):
                if stream.was_delivered and not stream.readers and self.size >= limit * 0.9:
                    stream.discard(disconnected())
        if self.size >= limit:
            raise UnavailableError(
                "overloaded", "The server has all the resumable streams it takes."
            )


class KeptStream:
    def __init__(
        self, keeper: ResumableStreams, exchange: Exchange, job: Job, wire: WireFormat
    ) -> None:
        self.id = keeper.tag + secrets.token_urlsafe(24)
        self.readers: list[Reader] = []
        self.unread_since = math.inf
        self.was_delivered = False
        self.events: deque[bytes] = deque()
        self.count = 0
        """Events so far, which is also the id of the last. Old ones may have left `events`."""
        self.has_ended = False
        self.error: ApiError | None = None
        self._keeper = keeper
        self.wire = wire
        self._size = 0
        self._usage: dict[str, int] = {}
        self._opening = Opening(job)
        self._generation = make_generation(exchange, job)

    async def open(self, exchange: Exchange) -> None:
        """Until the client has the address, a disconnect aborts as it does for any stream."""
        self._generation.start(self)
        self._keeper.streams[self.id] = self
        self._grow(_STREAM_OVERHEAD)
        exchange.connection.watcher = self
        await self._opening.wait()
        exchange.connection.watcher = None
        self.unread_since = monotonic()
        error = disconnected() if exchange.connection.outlet.is_closed else self.error
        if error and (error.status < 500 or self.count == 1):
            self.discard(error)
            raise error

    async def read(self, exchange: Exchange, after: int, headers: dict[str, str]) -> None:
        if after > self.count:
            raise BadRequestError("Last-Event-ID is past the stream's last event.")
        if after < self.count - len(self.events):
            raise _gone()
        if len(self.readers) >= _MAX_READERS:  # The oldest is likely a connection that died unseen.
            self.readers[0].exchange.connection.transport.abort()
        await start_stream(exchange, headers)
        reader = Reader(self, exchange, after)
        self.readers.append(reader)
        try:
            await reader.run()
        finally:
            self.readers.remove(reader)
            self.unread_since = monotonic()
            exchange.usage = self._usage or self._generation.usage()

    def discard(self, error: ApiError) -> None:
        self._generation.end(error)
        if self._keeper.streams.pop(self.id, None):
            self._grow(-self._size)

    def update(self, update: Update) -> None:
        self._add(self.wire.event(update))
        self._opening.heard(update.index)

    def close(self, error: ApiError | None) -> None:
        self.has_ended, self.error = True, error
        self._usage = self._generation.usage()
        self._add(self.wire.ending(self._usage, error))
        self._opening.release()
        asyncio.get_running_loop().call_soon(self._generation.dispose)  # Only events are kept.

    def tick(self, now: float) -> None:
        for reader in self.readers:
            reader.keep_alive(now, self._keeper.settings.keep_alive)

    def on_writable(self) -> None:
        return

    def on_disconnect(self) -> None:
        self._opening.release()

    def _add(self, event: bytes) -> None:
        if not event:
            return
        self.count += 1
        self.events.append(event := b"id: %d\n%b" % (self.count, event))
        self._grow(len(event) + _EVENT_OVERHEAD)
        for reader in self.readers:
            reader.on_writable()
        limit = self._keeper.settings.resume_bytes
        while len(self.events) > 1 and (self._size > limit // 16 or self._keeper.size > limit):
            self._grow(-len(self.events.popleft()) - _EVENT_OVERHEAD)

    def _grow(self, size: int) -> None:
        self._size += size
        self._keeper.size += size


class Reader:
    def __init__(self, stream: KeptStream, exchange: Exchange, after: int) -> None:
        self.exchange = exchange
        self._stream = stream
        self._connection = exchange.connection
        self._outlet = exchange.connection.outlet
        self._sent = after
        self._done: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        self._connection.watcher = self
        if self._outlet.is_closed:
            self.on_disconnect()
        self.on_writable()
        try:
            error = await self._done
        finally:
            self._connection.watcher = None
        if cause := error or self._stream.error:
            self.exchange.outcome = cause.code
        await self.exchange.end(self._stream.wire.ending({}, error) if error else b"")

    def keep_alive(self, now: float, interval: float) -> None:
        if not self._done.done():
            self._outlet.keep_alive(now, interval)

    def on_writable(self) -> None:
        stream = self._stream
        if self._done.done() or self._outlet.is_full:
            return
        missing = stream.count - self._sent
        if missing > len(stream.events):
            self._done.set_result(_gone())
            return
        if missing:
            self._outlet.send_chunk(b"".join(reversed([*islice(reversed(stream.events), missing)])))
            self._sent = stream.count
        if stream.has_ended:
            stream.was_delivered = True
            self._done.set_result(None)

    def on_disconnect(self) -> None:
        if not self._done.done():
            self._done.set_result(disconnected())


def _gone() -> ApiError:
    return ApiError(410, "events_dropped", "Those events are no longer kept. Use resume_from.")
