"""The two sinks that answer a request: one streams events, and one collects them."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from gateway.api.exchange import Exchange, disconnected, to_json
from gateway.api.lane import EventLane
from gateway.api.wire import STREAM_HEADERS, WireFormat
from gateway.errors import ApiError
from gateway.generation.generation import Generation
from gateway.generation.job import Backlog, Job, Lane, Update
from gateway.threads import run_sized

Commit = Callable[[], Awaitable[None]]
"""Runs after a generation succeeds, and before the client can know that it did."""

_HEADER_GRACE = 0.25
"""Seconds that headers wait for a first token, so that a quick refusal still gets its status."""


async def answer(
    exchange: Exchange,
    job: Job,
    wire: WireFormat,
    *,
    stream: bool,
    headers: Mapping[str, str] = {},
    commit: Commit | None = None,
) -> None:
    reply = (StreamedReply if stream else CollectedReply)(exchange, job, wire, commit)
    await reply.run(headers)


def make_generation(exchange: Exchange, job: Job) -> Generation:
    gateway = exchange.gateway
    if traceparent := exchange.traceparent:
        for request in job.requests:
            request.traceparent = traceparent
    return Generation(
        job, gateway.served.tokenizer, gateway.traffic, exchange.owner, exchange.arrived
    )


async def start_stream(exchange: Exchange, headers: Mapping[str, str]) -> None:
    await exchange.start(200, STREAM_HEADERS | dict(headers))
    exchange.connection.outlet.begin_stream()


class Opening:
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
        "_outlet",
        "_wire",
    )

    def __init__(
        self, exchange: Exchange, job: Job, wire: WireFormat, commit: Commit | None
    ) -> None:
        self._exchange = exchange
        self._connection = exchange.connection
        self._outlet = exchange.connection.outlet
        self._generation = make_generation(exchange, job)
        self._wire = wire
        self._commit = commit
        self._backlog = Backlog()
        self._ended: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()

    async def run(self, headers: Mapping[str, str]) -> None:
        connection, generation = self._connection, self._generation
        if connection.outlet.is_closed:
            raise disconnected()
        generation.start(self)
        connection.watcher = self
        try:
            await self._respond(headers)
        finally:
            if connection.watcher is self:
                connection.watcher = None
            self.on_disconnect()
            self._exchange.usage = generation.usage()
            generation.dispose()

    async def _respond(self, headers: Mapping[str, str]) -> None:
        raise NotImplementedError

    def update(self, update: Update) -> Lane | None:
        self._backlog.add(update)
        return None

    def close(self, error: ApiError | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)

    def tick(self, now: float) -> None:
        return

    def on_writable(self) -> None:
        return

    def on_disconnect(self) -> None:
        if not self._generation.has_ended:
            self._generation.end(disconnected())


class CollectedReply(Reply):
    async def _respond(self, headers: Mapping[str, str]) -> None:
        if error := await self._ended:
            raise error
        updates, usage = self._backlog.take(), self._generation.usage()
        scores = sum(len(u.scores or ()) + len(u.prompt_scores or ()) for u in updates)
        body = await run_sized(scores * 8, lambda: to_json(self._wire.collected(updates, usage)))
        if self._commit:
            await self._commit()
        await self._exchange.reply(body, 200, headers)


class StreamedReply(Reply):
    __slots__ = ("_early", "_is_behind", "_lanes", "_last_events", "_opening")

    def __init__(
        self, exchange: Exchange, job: Job, wire: WireFormat, commit: Commit | None
    ) -> None:
        super().__init__(exchange, job, wire, commit)
        self._opening = Opening(job)
        self._early: list[Update] | None = []
        """What came before the headers went. None from then on."""
        self._is_behind = True
        """True while updates cannot go straight to the socket."""
        self._last_events: list[bytes] = []
        """Each choice's last event waits for the commit, if there is one."""
        self._lanes: dict[int, Lane] = {}

    def update(self, update: Update) -> Lane | None:
        if self._is_behind or self._outlet.is_full:
            self._hold(update)
            return None
        event = self._wire.event(update)
        if self._commit and update.finish_reason:
            self._last_events.append(event)
        elif event:  # Straight from the step loop: no task wakes for a token.
            self._outlet.send_chunk(event)
        if update.finish_reason or not self._wire.is_plain:
            return None
        if (index := update.index) not in self._lanes:
            self._lanes[index] = EventLane(self._wire, index, self._outlet)
        return self._lanes[index]

    def close(self, error: ApiError | None) -> None:
        super().close(error)
        self._opening.release()

    def tick(self, now: float) -> None:
        if not self._is_behind:
            self._outlet.keep_alive(now, self._exchange.gateway.settings.keep_alive)

    def on_writable(self) -> None:
        if self._early is None and not self._ended.done():
            self._catch_up(self._backlog.take())

    async def _respond(self, headers: Mapping[str, str]) -> None:
        exchange = self._exchange
        await self._opening.wait()
        error = self._ended.result() if self._ended.done() else None
        if error and (error.status < 500 or not self._early):
            raise error
        await start_stream(exchange, headers)
        early, self._early = self._early or [], None
        if self._ended.done():  # A short reply goes in one write.
            self._last_events += map(self._wire.event, early)
        else:
            self._catch_up(early)

        error = await self._ended
        rest = [*map(self._wire.event, self._backlog.take()), *self._last_events]
        if self._commit and not error:
            try:
                await self._commit()
            except ApiError as failed:
                error, rest = failed, []
        if error:
            exchange.outcome = error.code
        await exchange.end(b"".join([*rest, self._wire.ending(self._generation.usage(), error)]))

    def _hold(self, update: Update) -> None:
        if self._early is not None:
            self._early.append(update)
            self._opening.heard(update.index)
        else:  # This stream alone falls behind, and later catches up in one event for each choice.
            self._is_behind = True
            self._backlog.add(update)

    def _catch_up(self, updates: list[Update]) -> None:
        self._is_behind = self._outlet.is_closed
        for update in updates:
            self.update(update)
