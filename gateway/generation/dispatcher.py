"""Carries out a scheduler's decisions: it gives requests to engines, at once or after a hold."""

from __future__ import annotations

import asyncio
import itertools
import logging
import secrets
from contextlib import suppress
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from gateway.engines.base import Delta, Engine, EngineRequest, Listener
from gateway.errors import ApiError, internal_error, no_engine
from gateway.generation.counters import Histogram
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


class Waiter(Protocol):
    """Whoever lets a request be held, and is told what becomes of it."""

    def hold_began(self) -> None: ...

    def hold_ended(self, seconds: float) -> None:
        """The request has gone to an engine, or has been taken back."""

    def end(self, error: ApiError) -> None:
        """The request cannot go to any engine. This must lead to `Dispatcher.end`."""


class Submission:
    """One request on its way to one engine. A request that moves makes another."""

    __slots__ = ("cached_tokens", "has_begun", "has_ended", "id", "ticket")

    def __init__(self, request: EngineRequest, owner: str, hint: str | None = None) -> None:
        """Gives `request` a new id."""
        self.id = request.id = new_request_id()
        self.ticket = Ticket(request, owner, hint)
        self.has_begun = self.has_ended = False
        self.cached_tokens: int | None = None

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
        pool.on_change = self._wake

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
        """Start a request on one of `engines`. Only one that has a `waiter` may be held."""
        ticket, now = submission.ticket, _now()
        self._scheduler.place(ticket, trusted(engines), now, may_wait=waiter is not None)
        if ticket.engine is not None:
            ticket.engine.submit(ticket.request, listener)
        else:
            assert waiter is not None
            self._held[ticket] = _Held(submission, listener, waiter, now)
            waiter.hold_began()
        self._wake()

    def hear(self, submission: Submission, delta: Delta) -> None:
        """It must be shown a request's first id and its cached count, and may be shown more."""
        if submission.cached_tokens is None:
            submission.cached_tokens = delta.cached_tokens
        if delta.token_ids and not submission.has_begun:
            submission.has_begun = True
            ticket = submission.ticket
            self._scheduler.begin(ticket, _now())
            if ticket.engine is not None and self._scheduler.wants_report(ticket.engine):
                ticket.engine.refresh_report()
            self._wake()

    def end(self, submission: Submission, output_tokens: int) -> None:
        """Take a request from its engine or from the queue. Harmless if it has ended."""
        if submission.has_ended:
            return
        submission.has_ended = True
        ticket = submission.ticket
        if ticket in self._held:
            self._end_hold(ticket)
        elif ticket.engine is not None:
            ticket.engine.abort(submission.id)
        self._scheduler.end(ticket, _now(), output_tokens, submission.cached_tokens)
        self._wake()

    def tick(self) -> None:
        """Call it about once a second."""
        self._scheduler.observe(self._pool.ready, _now())
        self._wake()

    def release_all(self) -> None:
        """From now on, whatever is held goes to an engine as fast as the event loop allows."""
        self._all_are_due = True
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
        # An engine that has just failed its streams seems to have room for the whole queue.
        engines = trusted([engine for engine in self._pool.ready if not engine.exited.done()])
        if ticket := self._scheduler.release(engines, _now(), at_once=self._all_are_due):
            held = self._end_hold(ticket)
            try:
                self._start_released(held)
            except Exception:
                log.exception("A held request could not be started.")
                held.waiter.end(internal_error())
            await take_turn(seconds_to_submit(BYTES_PER_SENT_ID * ticket.length))
        elif self._held:
            await self._wait_for_news()

    async def _wait_for_news(self) -> None:
        deadline = self._scheduler.next_deadline
        if deadline is not None:
            deadline = max(deadline, _now() + _SHORTEST_SLEEP)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                await self._has_news.wait()

    def _start_released(self, held: _Held) -> None:
        submission, listener, waiter, _ = held
        ticket = submission.ticket
        if ticket.engine is not None:
            ticket.engine.submit(ticket.request, listener)
        elif engines := self._pool.candidates(ticket.request, (), None):
            # Only engines that are paused or suspect have its adapter.
            self._scheduler.end(ticket, _now(), 0, None)
            submission.ticket = Ticket(ticket.request, ticket.owner, ticket.hint)
            self.submit(submission, engines, listener)
        else:
            waiter.end(no_engine())

    def _end_hold(self, ticket: Ticket) -> _Held:
        held = self._held.pop(ticket)
        seconds = _now() - held.since
        self._holds.add(seconds)
        held.waiter.hold_ended(seconds)
        return held


def _now() -> float:
    return asyncio.get_running_loop().time()
