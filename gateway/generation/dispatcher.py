"""Carries out a scheduler's decisions: it gives requests to engines, at once or after a hold."""

from __future__ import annotations

import asyncio
import itertools
import logging
import secrets
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from gateway.engines.base import Delta, Engine, EngineRequest, Listener, Origin
from gateway.errors import ApiError, internal_error, no_engine
from gateway.generation.counters import Histogram
from gateway.generation.waiting import Wait, Waiter, WaitingRoom
from gateway.pacing import take_turn
from gateway.scheduling.pool import Pool, trusted
from gateway.scheduling.scheduler import Figures
from gateway.scheduling.ticket import Ticket

log = logging.getLogger(__name__)

_SUBMIT_SECONDS = 3e-4
_SUBMIT_SECONDS_PER_BYTE = 5e-9
BYTES_PER_SENT_ID = 7
_SHORTEST_SLEEP = 0.002
"""A timer may fire a little before its time, which must not become a busy loop."""

_PROCESS = secrets.token_hex(6)
_serials = itertools.count()


def new_request_id() -> str:
    return f"{_PROCESS}-{next(_serials)}"


def seconds_to_submit(sent_bytes: float) -> float:
    """What an engine's adapter spends later, in tasks of its own, on a request of this size."""
    return _SUBMIT_SECONDS + _SUBMIT_SECONDS_PER_BYTE * sent_bytes


def seconds_to_start(request: EngineRequest) -> float:
    return seconds_to_submit(BYTES_PER_SENT_ID * len(request.prompt))


class Submission:
    """One request on its way to one engine. A request that moves makes another."""

    __slots__ = ("cached_tokens", "has_begun", "has_ended", "id", "origin", "ticket")

    def __init__(self, request: EngineRequest, owner: str, hint: str | None = None) -> None:
        """Gives `request` a new id."""
        self.id = request.id = new_request_id()
        self.ticket = Ticket(request, owner, hint)
        self.has_begun = self.has_ended = False
        self.cached_tokens: int | None = None
        self.origin: Origin | None = None
        """As its engine was when it got the request. Whoever has used it may set it to None."""

    def drop_prompt(self) -> None:
        """Once its engine has it. A list of ids takes ten times the memory of an engine's copy."""
        self.ticket.request = replace(self.ticket.request, prompt=[])


class _Held(NamedTuple):
    submission: Submission
    listener: Listener
    waiter: Waiter
    since: float


class Dispatcher:
    """The only caller of one pool's scheduler. It supplies the time, and does what it is told.

    Held requests are released by a task, which exists only while there are any. So neither `submit`
    nor `end` ever starts another request, and an engine's step loop may call both.
    """

    def __init__(self, pool: Pool, holds: Histogram) -> None:
        self._pool = pool
        self._scheduler = pool.scheduler
        self._holds = holds
        self._held: dict[Ticket, _Held] = {}
        self._all_are_due = False
        self._has_news = asyncio.Event()
        self._releasing: asyncio.Task[None] | None = None
        self.waiting = WaitingRoom()
        """The requests that wait for the end of a pause."""
        self._paused_since: float | None = None
        self._paused_seconds = 0.0
        pool.watchers.append(self._follow_pool)

    @property
    def held(self) -> int:
        return len(self._held)

    def figures(self) -> Figures:
        return self._scheduler.figures()

    def submit(
        self,
        submission: Submission,
        engines: list[Engine],
        listener: Listener,
        waiter: Waiter | None = None,
    ) -> None:
        """Start a request on one of `engines`, not all of which are paused.

        Only one that has a `waiter` may be held.
        """
        ticket, now = submission.ticket, _now()
        may_wait = waiter is not None
        self._scheduler.place(ticket, trusted(engines), self._running_time(), may_wait=may_wait)
        if ticket.engine is not None:
            _start(submission, ticket.engine, listener)
        else:
            assert waiter is not None
            self._held[ticket] = _Held(submission, listener, waiter, now)
            waiter.hold_began()
        self._wake()

    def submit_when_running(
        self, submission: Submission, listener: Listener, waiter: Waiter
    ) -> None:
        """Start a request on any engine, at once or after a pause. Raises if there is none."""
        pool, request = self._pool, submission.ticket.request

        def must_wait() -> bool:
            return pool.must_wait(pool.candidates(request))

        def go_on() -> None:
            if not (engines := pool.candidates(request)):
                raise no_engine()
            self.submit(submission, engines, listener)

        if must_wait():
            self.waiting.add(submission, Wait(waiter, must_wait, go_on, seconds_to_start(request)))
        else:
            go_on()

    def hear(self, submission: Submission, delta: Delta) -> None:
        """It must be shown a request's first id and its cached count, and may be shown more."""
        if submission.cached_tokens is None:
            submission.cached_tokens = delta.cached_tokens
        if delta.token_ids and not submission.has_begun:
            submission.has_begun = True
            ticket = submission.ticket
            self._scheduler.begin(ticket, self._running_time())
            if ticket.engine is not None and self._scheduler.wants_report(ticket.engine):
                ticket.engine.refresh_report()
            self._wake()

    def end(self, submission: Submission, output_tokens: int) -> None:
        """Take a request from its engine or from the queue. Harmless if it has ended."""
        if submission.has_ended:
            return
        submission.has_ended = True
        ticket = submission.ticket
        self.waiting.remove(submission)
        if ticket in self._held:
            self._end_hold(ticket)
        elif ticket.engine is not None:
            ticket.engine.abort(submission.id)
        self._scheduler.end(ticket, self._running_time(), output_tokens, submission.cached_tokens)
        self._wake()

    def tick(self) -> None:
        """Call it about once a second."""
        self._scheduler.observe(self._pool.ready, self._running_time())
        self._follow_pool()

    def release_all(self) -> None:
        """From now on, whatever is held goes to an engine as fast as the event loop allows."""
        self._all_are_due = True
        self._wake()

    def _running_time(self) -> float:
        """The scheduler's clock. It stands while the pool is paused, as no run can go on then."""
        now = _now() if self._paused_since is None else self._paused_since
        return now - self._paused_seconds

    def _follow_pool(self) -> None:
        if not self._pool.is_paused:
            if self._paused_since is not None:
                self._paused_seconds += _now() - self._paused_since
            self._paused_since = None
        elif self._paused_since is None:
            self._paused_since = _now()
        self._scheduler.follow(self._pool.ready, self._running_time())
        self.waiting.wake()
        self._wake()

    def _wake(self) -> None:
        if self._releasing is not None and not self._releasing.done():
            self._has_news.set()
        elif self._held:
            self._releasing = asyncio.create_task(self._release_while_held())

    async def _release_while_held(self) -> None:
        while self._held:
            try:
                await self._release_next()
            except Exception:  # It may have lost any of them, which would then wait for ever.
                log.exception("The scheduler failed, and so do the requests that it held.")
                for held in list(self._held.values()):
                    held.waiter.end(internal_error())
                    await asyncio.sleep(0)  # A job of many choices is aborted over several passes.

    async def _release_next(self) -> None:
        await take_turn()
        self._has_news.clear()
        if self._pool.is_paused:
            await self._has_news.wait()
            return
        # An engine that has just failed its streams seems to have room for the whole queue.
        engines = trusted([engine for engine in self._pool.ready if not engine.exited.done()])
        now = self._running_time()
        if ticket := self._scheduler.release(engines, now, at_once=self._all_are_due):
            held = self._end_hold(ticket)
            try:
                self._start_released(held)
            except ApiError as error:
                held.waiter.end(error)
            except Exception:
                log.exception("A held request could not be started.")
                held.waiter.end(internal_error())
            await take_turn(seconds_to_start(ticket.request))
        elif self._held:
            await self._wait_for_news()

    async def _wait_for_news(self) -> None:
        deadline = self._scheduler.next_deadline
        if deadline is not None:
            deadline = max(deadline + self._paused_seconds, _now() + _SHORTEST_SLEEP)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._has_news.wait()

    def _start_released(self, held: _Held) -> None:
        submission, listener, waiter, _ = held
        ticket = submission.ticket
        if ticket.engine is not None:
            _start(submission, ticket.engine, listener)
        else:  # Engines that are paused or suspect may have its adapter.
            self._scheduler.end(ticket, self._running_time(), 0, None)
            submission.ticket = Ticket(ticket.request, ticket.owner, ticket.hint)
            self.submit_when_running(submission, listener, waiter)

    def _end_hold(self, ticket: Ticket) -> _Held:
        held = self._held.pop(ticket)
        seconds = _now() - held.since
        self._holds.add(seconds)
        held.waiter.hold_ended(seconds)
        return held


def _start(submission: Submission, engine: Engine, listener: Listener) -> None:
    submission.origin = Origin([(0, engine.weight_version)], engine.logprobs_mode)
    engine.submit(submission.ticket.request, listener)


def _now() -> float:
    return asyncio.get_running_loop().time()
