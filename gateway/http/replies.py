"""The two sinks that answer a request: one streams events, and one collects them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping

from gateway.errors import ApiError
from gateway.generation.generation import Generation
from gateway.generation.job import Backlog, Job, TokenFastPath, Update
from gateway.http.exchange import Exchange, disconnected
from gateway.http.pieces import MARK, send_json
from gateway.http.sinks.event_template import EventTemplate
from gateway.http.wire import STREAM_HEADERS, WireFormat
from gateway.pacing import take_turn
from gateway.threads import run_sized

Commit = Callable[[], Awaitable[None]]
"""Runs after a generation succeeds, and before the client can know that it did."""

_HEADER_GRACE = 0.25
"""Seconds that headers wait for a first token, so that a quick refusal still gets its status."""
_MAX_EARLY_UPDATES = 1024
_WRITE_BYTES = 16 << 10
_STEP_BYTES = 256 << 10
"""The most that one step may write for one reply without waiting for its client."""

# Estimates of memory, for the budget.
_BYTES_PER_PROMPT_ID = 8
_BYTES_PER_PROMPT_SCORE = 60
_BYTES_PER_WAITING_ID = 16
_BYTES_PER_WAITING_SCORE = 14
_UNCOUNTED_ENGINE_BYTES = 8 << 20
"""Copies for engines up to this size are gone within moments."""


async def answer(
    exchange: Exchange,
    job: Job,
    wire: WireFormat,
    *,
    stream: bool,
    headers: Mapping[str, str] = {},
    commit: Commit | None = None,
) -> None:
    generation = await prepare_generation(exchange, job)
    reply = (StreamedReply if stream else CollectedReply)(exchange, generation, wire, commit)
    await reply.run(headers)


async def prepare_generation(exchange: Exchange, job: Job) -> Generation:
    gateway = exchange.gateway
    exchange.hold(
        _BYTES_PER_PROMPT_ID * job.prompt_tokens
        + _BYTES_PER_PROMPT_SCORE * job.prompt_score_count
        + max(job.engine_bytes - _UNCOUNTED_ENGINE_BYTES, 0)
    )
    traceparent = exchange.traceparent
    salt = gateway.cache_salt(exchange.owner, job.requests[0].cache_salt)
    for request in job.requests:
        request.traceparent, request.cache_salt = traceparent, salt
    tokenizer = gateway.served.tokenizer
    # A choice decodes `resume_from`, and reads its prompt back to the last ordinary token.
    work_per_id = 128 if job.stop else 8  # Stops are matched letter by letter, and ids can be long.
    return await run_sized(
        work_per_id * len(job.resume_from) + 16 * len(job.requests) + job.engine_bytes // 64,
        lambda: Generation(job, tokenizer, gateway.admission, exchange.owner, exchange.arrived),
    )


async def start_stream(exchange: Exchange, headers: Mapping[str, str]) -> None:
    await exchange.start(200, STREAM_HEADERS | dict(headers))
    exchange.connection.writer.begin_stream()


class HeaderGate:
    """When a stream's headers may go: once the engine has had its chance to refuse the job."""

    __slots__ = ("_is_due", "_timer", "_unanswered")

    def __init__(self, job: Job) -> None:
        loop = asyncio.get_running_loop()
        self._unanswered = set(job.unchecked)
        self._is_due = loop.create_future()
        self._timer = None if job.unchecked else loop.call_later(_HEADER_GRACE, self.release)

    def heard(self, index: int) -> None:
        self._unanswered.discard(index)
        if not self._unanswered:
            self.release()

    def release(self) -> None:
        if not self._is_due.done():
            self._is_due.set_result(None)

    async def wait(self) -> None:
        try:
            await self._is_due
        finally:
            if self._timer:
                self._timer.cancel()


class Reply:
    """Ties a generation's life to its client's connection."""

    __slots__ = (
        "_backlog",
        "_commit",
        "_connection",
        "_ended",
        "_exchange",
        "_generation",
        "_most_waiting",
        "_wire",
        "_writer",
    )

    def __init__(
        self, exchange: Exchange, generation: Generation, wire: WireFormat, commit: Commit | None
    ) -> None:
        self._exchange = exchange
        self._connection = exchange.connection
        self._writer = exchange.connection.writer
        self._generation = generation
        self._wire = wire
        self._commit = commit
        self._backlog = Backlog()
        self._most_waiting = 0
        """The most ids that the backlog has had, all of which the budget has counted."""
        self._ended: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()

    async def run(self, headers: Mapping[str, str]) -> None:
        connection, generation = self._connection, self._generation
        if connection.writer.is_closed:
            raise disconnected()
        connection.watcher = self
        try:
            await generation.start_in_turns(self)
            try:
                await self._respond(headers)
            finally:
                self.on_disconnect()
                self._exchange.usage = generation.usage()
                generation.dispose()
        finally:
            if connection.watcher is self:
                connection.watcher = None

    async def _respond(self, headers: Mapping[str, str]) -> None:
        raise NotImplementedError

    def update(self, update: Update) -> TokenFastPath | None:
        self._backlog.add(update)
        return None

    def close(self, error: ApiError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)

    def tick(self, now: float) -> None:
        try:
            self._count_backlog()
        except ApiError as error:
            self._generation.end(error)

    def on_writable(self) -> None:
        return

    def on_disconnect(self) -> None:
        if not self._generation.has_ended:
            self._generation.end(disconnected())

    def _count_backlog(self) -> None:
        if self._backlog and (more := self._backlog.count_ids() - self._most_waiting) > 0:
            self._most_waiting += more
            width = self._generation.job.requests[0].sampling.logprobs
            scores = 0 if width is None else width + 1
            self._exchange.hold(more * (_BYTES_PER_WAITING_ID + _BYTES_PER_WAITING_SCORE * scores))


class CollectedReply(Reply):
    """Sends one JSON value, once every choice has finished."""

    async def _respond(self, headers: Mapping[str, str]) -> None:
        if error := await self._ended:
            raise error
        wire, count = self._wire, len(self._backlog)
        choices: Iterable[object] = map(wire.choice, self._backlog.take())
        if self._commit:  # What is committed is what the format has made of every choice.
            made = []
            for choice in choices:
                made.append(choice)
                await take_turn()
            choices = made
            await self._commit()
        listed = list(choices) if count == 1 else wire.long_values.one_by_one(choices)
        reply = wire.collected(listed, self._generation.usage())
        await send_json(self._exchange, reply, wire.long_values, headers)


class StreamedReply(Reply):
    """Sends each event from the step loop, or from the request's own task while it is behind.

    It falls behind when its client does not read, or when an event is too large to write at once.
    """

    __slots__ = (
        "_early",
        "_gate",
        "_has_news",
        "_is_behind",
        "_large_event",
        "_large_event_bytes",
        "_last_events",
        "_templates",
        "_unwritten",
    )

    def __init__(
        self, exchange: Exchange, generation: Generation, wire: WireFormat, commit: Commit | None
    ) -> None:
        super().__init__(exchange, generation, wire, commit)
        self._gate = HeaderGate(generation.job)
        self._early: list[Update] | None = []
        """The first updates, while the headers wait. None from then on."""
        self._is_behind = True
        """True while updates cannot go straight to the socket."""
        self._has_news: asyncio.Future[None] | None = None
        self._large_event = b""
        self._large_event_bytes = max(_STEP_BYTES // len(generation.job.requests), 2048)
        self._last_events: list[bytes] = []
        """Each choice's last event waits for the commit, if there is one."""
        self._templates: dict[int, EventTemplate] = {}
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
        if update.finish_reason or not self._wire.has_fast_path:
            return None
        if (index := update.index) not in self._templates:
            self._templates[index] = EventTemplate(self._wire, index, self._writer)
        return self._templates[index]

    def close(self, error: ApiError | None) -> None:
        super().close(error)
        self._gate.release()
        self._wake()

    def tick(self, now: float) -> None:
        if self._is_behind:
            super().tick(now)
        else:
            self._writer.keep_alive(now, self._exchange.gateway.settings.keep_alive)

    async def _respond(self, headers: Mapping[str, str]) -> None:
        exchange = self._exchange
        await self._gate.wait()
        error = self._ended.result() if self._ended.done() else None
        if error and (error.status < 500 or not self._early):
            raise error
        await start_stream(exchange, headers)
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
        if self._commit and not error:
            try:
                await self._commit()
            except ApiError as failed:
                error = failed
            else:
                await self._write(self._last_events)
        if error:
            exchange.outcome = error.code
        # A short reply goes in one write.
        await exchange.end(
            self._take_unwritten() + self._wire.ending(self._generation.usage(), error)
        )

    def _event(self, update: Update) -> bytes:
        event = self._wire.event(update)
        if self._commit and update.finish_reason:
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
        while self._templates:  # Or they would write into the middle of an event.
            self._templates.popitem()[1].block()
        self._wake()

    def _wake(self) -> None:
        if self._has_news and not self._has_news.done():
            self._has_news.set_result(None)

    async def _catch_up(self) -> None:
        """Write all that is waiting, with one event for each choice."""
        if event := self._large_event:
            self._large_event = b""
            await self._write([event])
        while self._backlog:
            await self._exchange.add(self._take_unwritten())
            await self._write(map(self._event, self._backlog.take()))

    async def _write(self, events: Iterable[bytes]) -> None:
        """Send events at the client's pace. The last few bytes stay in `_unwritten`."""
        for event in events:
            for piece in self._wire.long_values.fill_in(event):
                self._unwritten += piece
                if len(self._unwritten) >= _WRITE_BYTES:
                    await self._exchange.add(self._take_unwritten())
                    await take_turn()
                    if self._writer.is_closed:
                        raise disconnected()

    def _take_unwritten(self) -> bytes:
        data = bytes(self._unwritten)
        self._unwritten.clear()
        return data
