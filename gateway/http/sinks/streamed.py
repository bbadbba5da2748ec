"""The sink of a stream of server-sent events."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from gateway.errors import ApiError
from gateway.generation.generation import Generation
from gateway.generation.job import TokenFastPath, Update
from gateway.http.chunk_writer import KEEP_ALIVE_COMMENT
from gateway.http.exchange import Exchange
from gateway.http.sinks.connected import ConnectedReply
from gateway.http.sinks.event_template import FastPaths
from gateway.http.sinks.stream_headers import HeaderGate, start_stream
from gateway.pacing import take_turn
from gateway.serving.encoding import Answer
from gateway.serving.long_values import MARK

_MAX_EARLY_UPDATES = 1024
_WRITE_BYTES = 16 << 10
_STEP_BYTES = 256 << 10
"""The most that one step may write for one reply without waiting for its client."""


class StreamedReply(ConnectedReply):
    """Sends each event from the step loop, or from the request's own task while it is behind.

    It falls behind when its client does not read, or when an event is too large to write at once.
    """

    __slots__ = (
        "_early",
        "_fast_paths",
        "_gate",
        "_has_news",
        "_is_behind",
        "_large_event",
        "_large_event_bytes",
        "_last_events",
        "_unwritten",
    )

    def __init__(self, exchange: Exchange, generation: Generation, answer: Answer) -> None:
        super().__init__(exchange, generation, answer)
        self._gate = HeaderGate(generation.job)
        self._early: list[Update] | None = []
        """The first updates, while the headers wait. None from then on."""
        self._is_behind = True
        """True while updates cannot go straight to the socket."""
        self._fast_paths = FastPaths(answer, self._writer)
        self._has_news: asyncio.Future[None] | None = None
        self._large_event = b""
        self._large_event_bytes = max(_STEP_BYTES // len(generation.job.requests), 2048)
        self._last_events: list[bytes] = []
        """Each choice's last event waits for the commit, if there is one."""
        self._unwritten = bytearray()

    def update(self, update: Update) -> TokenFastPath | None:
        if self._is_behind or self._writer.is_full:
            self._hold(update)
            return None
        event = self._event(update)
        if len(event) > self._large_event_bytes or MARK in event:
            self._large_event = event
            self._fall_behind()
            return None
        if event:  # Straight from the step loop: no task wakes for a token.
            self._writer.send_chunk(event)
        return None if update.finish_reason else self._fast_paths.of_choice(update.index)

    def close(self, error: ApiError | None) -> None:
        super().close(error)
        self._gate.ended(error)
        self._wake()

    def tick(self, now: float) -> None:
        if self._generation.held_choices:
            self._gate.held()
        if self._is_behind or self._answer.keeps_output or self._generation.job.extra_bytes:
            super().tick(now)
        if self._is_behind or self._ended.done():
            return
        if self._writer.is_quiet(now, self._exchange.limits.keep_alive):
            event = self._answer.waiting() or KEEP_ALIVE_COMMENT
            if MARK in event:
                self._large_event = event
                self._fall_behind()
            else:
                self._writer.send_chunk(event)

    async def _respond(self) -> None:
        exchange = self._exchange
        await self._gate.wait()
        self._generation.mark_streaming()
        await start_stream(exchange, self._answer.headers)
        early, self._early = self._early or [], None
        await self._write(map(self._event, early))
        await self._catch_up()
        while not self._ended.done():
            if self._unwritten:
                self._writer.send_chunk(self._take_unwritten())
            self._is_behind = False
            self._has_news = asyncio.get_running_loop().create_future()
            await self._has_news
            await self._catch_up()

        error = self._ended.result()
        if self._answer.commit and not error:
            try:
                await self._answer.commit(self._usage())
            except ApiError as failed:
                error = failed
            else:
                await self._write(self._last_events)
        if error:
            exchange.outcome = error.code
        await self._wait_for_charge()
        usage = self._generation.billable(self._usage()) if error else self._usage()
        await self._write([self._encoder.ending(usage, error)])
        await exchange.end(self._take_unwritten())  # A short reply goes in this one write.

    def _event(self, update: Update) -> bytes:
        event = self._encoder.event(update)
        if self._answer.commit and update.finish_reason:
            self._last_events.append(event)
            return b""
        return event

    def _hold(self, update: Update) -> None:
        if self._early is None:  # This stream alone falls behind, and later catches up.
            self._backlog.add(update)
            if not self._is_behind:
                self._fall_behind()
            return
        if len(self._early) < _MAX_EARLY_UPDATES:
            self._early.append(update)
        else:
            self._backlog.add(update)
        self._gate.heard(update.index)

    def _fall_behind(self) -> None:
        self._is_behind = True
        self._fast_paths.block()  # Or they would write into the middle of an event.
        self._wake()

    def _wake(self) -> None:
        if self._has_news and not self._has_news.done():
            self._has_news.set_result(None)

    async def _catch_up(self) -> None:
        """Write all that is waiting, in a few large events."""
        if event := self._large_event:
            self._large_event = b""
            await self._write([event])
        while self._backlog:
            await self._exchange.add(self._take_unwritten())
            await self._write(map(self._event, self._backlog.take_slices()))

    async def _write(self, events: Iterable[bytes]) -> None:
        """Send events at the client's pace. The last few bytes stay in `_unwritten`."""
        for number, event in enumerate(events):
            if number:
                await take_turn()
            for piece in self._encoder.long_values.fill_in(event):
                self._unwritten += piece
                if len(self._unwritten) >= _WRITE_BYTES:
                    await self._exchange.add(self._take_unwritten())
                    await take_turn()
                    self._exchange.check_connected()

    def _take_unwritten(self) -> bytes:
        data = bytes(self._unwritten)
        self._unwritten.clear()
        return data
