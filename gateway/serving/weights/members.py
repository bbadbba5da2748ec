"""The healthy engines of one pool: those that serve, and those that are out for their weights."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from gateway.engines.base import Engine, Failure, Fault
from gateway.engines.controls import ControlError, ControlState, PauseMode
from gateway.scheduling.pool import Pool
from gateway.serving.weights.board import Checkpoint

log = logging.getLogger(__name__)

T = TypeVar("T")

_LEFT_BEHIND = Failure(Fault.UNAVAILABLE, "The engine could not load the new weights.")
_LONGEST_CALL_SECONDS = 3600.0
"""An engine may pass its checks and never answer a call, which would keep the lock for ever."""


class Member:
    """One engine, from its first health check to its last."""

    def __init__(self, engine: Engine, pool: Pool) -> None:
        self.engine = engine
        self.name = engine.name
        self.seen_version: str | None = None
        """Its weights when the keeper last looked."""
        self.why_out = "It is joining."
        self.failures = 0
        """Of attempts to load weights, since the last that worked."""
        self.next_try = 0.0
        self.arrived = asyncio.get_running_loop().time()
        self.needs_resume = False
        """We paused it for an update, and have not resumed it."""
        self._pool = pool
        self._gone: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def is_serving(self) -> bool:
        return self.engine in self._pool.ready

    @property
    def is_untouched(self) -> bool:
        """Whether no load can have damaged it, as it has not been left paused."""
        return not (self.needs_resume or self.engine.paused)

    def let_in(self) -> None:
        if not (self.is_serving or self._gone.done()):
            log.info("Engine %s is in the pool.", self.name)
            self.failures, self.needs_resume = 0, False  # Another replica may have mended it.
            self._pool.add(self.engine)
            self._set_joining(is_joining=False)

    def keep_out(self, why: str, *, is_expected: bool) -> None:
        """Requests wait for an engine that `is_expected`, if no other can take them."""
        self._set_joining(is_joining=is_expected and not self._gone.done())
        if self.is_serving:
            self._pool.remove(self.engine)
        if why != self.why_out:
            self.why_out = why
            log.info("Engine %s takes no requests. %s", self.name, why)

    def leave(self) -> None:
        self._gone.set_result(None)
        self._set_joining(is_joining=False)
        if self.is_serving:
            self._pool.remove(self.engine)

    async def call(self, work: Awaitable[T]) -> T:
        """A control call may take long, but it ends if the engine fails its checks."""
        task = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self._gone]
            await asyncio.wait(
                either, timeout=_LONGEST_CALL_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if task.done():
                return task.result()
            if self._gone.done():
                raise ControlError("The engine failed its health check.")
            raise ControlError(f"The engine did not answer in {_LONGEST_CALL_SECONDS:g} s.")
        finally:
            task.cancel()
            # It may yet end with an error of its own, which asyncio would log as never retrieved.
            task.add_done_callback(lambda _: task.cancelled() or task.exception())

    async def ask_state(self) -> ControlState:
        engine, notes = self.engine, self.engine.notes
        state = await self.call(engine.controls.state())
        if engine.notes == notes:
            engine.note_weights(state.weight_version)
            engine.note_pause(state.is_paused or state.is_sleeping)
        return state._replace(weight_version=engine.version_named(state.weight_version))

    async def load(self, checkpoint: Checkpoint, mode: PauseMode, *, keeps_pause: bool) -> None:
        """Pause, load and resume. With `keeps_pause`, a pause that it was in already goes on."""
        assert checkpoint.path is not None
        controls, state = self.engine.controls, await self.ask_state()
        is_stopped = state.is_paused or state.is_sleeping
        self.needs_resume |= not (is_stopped and keeps_pause)
        if not is_stopped:
            await self.call(controls.pause(mode, clear_cache=True))
        await self.call(controls.load_weights(checkpoint.path, checkpoint.version))
        self.seen_version = self.engine.weight_version
        await self.resume_if_needed()
        self.failures = 0

    async def resume_if_needed(self) -> None:
        if self.needs_resume:
            await self.call(self.engine.controls.resume())
            self.needs_resume = False

    async def evict(self, error: ControlError) -> None:
        """After a failed load. It stays paused, so that every replica's streams go elsewhere."""
        self.keep_out(f"It could not load the weights: {error}", is_expected=False)
        self.engine.abort_all(_LEFT_BEHIND)
        self.failures += 1
        self.next_try = asyncio.get_running_loop().time() + min(2**self.failures, 60)
        with suppress(ControlError):
            await self.call(self.engine.controls.pause("abort", clear_cache=True))
            self.needs_resume = True

    def _set_joining(self, *, is_joining: bool) -> None:
        joining = self._pool.joining
        if is_joining != (self.engine in joining):
            (joining.append if is_joining else joining.remove)(self.engine)
            self._pool.on_change()


class Results(dict[Member, T | ControlError]):
    """What came of one call on each of several engines."""

    @property
    def failed(self) -> dict[Member, ControlError]:
        return {member: each for member, each in self.items() if isinstance(each, ControlError)}

    @property
    def done(self) -> dict[Member, T]:
        return {m: each for m, each in self.items() if not isinstance(each, ControlError)}


async def on_each(members: Iterable[Member], work: Callable[[Member], Awaitable[T]]) -> Results[T]:
    """On all at once. One engine's failure does not stop the others."""

    async def attempt(member: Member) -> tuple[Member, T | ControlError]:
        try:
            return member, await member.call(work(member))
        except ControlError as error:
            return member, error
        except Exception as error:  # Or the other engines would be left half-way.
            log.exception("A call to engine %s failed.", member.name)
            return member, ControlError(f"The call failed with {type(error).__name__}.")

    return Results(await asyncio.gather(*map(attempt, members)))


class Members:
    """`HealthChecks` adds and removes them."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.behind: set[str] = set()
        """As `Wanted.behind`, which gets it when the lock is freed."""
        self._members: dict[Engine, Member] = {}

    def __iter__(self) -> Iterator[Member]:
        return iter(sorted(self._members.values(), key=lambda member: member.name))

    @property
    def serving(self) -> list[Member]:
        return [member for member in self if member.is_serving]

    def add(self, engine: Engine) -> Member:
        member = self._members[engine] = Member(engine, self.pool)
        return member

    def remove(self, engine: Engine) -> None:
        self._members.pop(engine).leave()
