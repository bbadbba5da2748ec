"""Lets an engine serve only with the current weights, and loads them on one that lacks them."""

from __future__ import annotations

import asyncio
import enum
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from gateway.engines.base import Engine
from gateway.engines.controls import ControlError, ControlRefusedError, PauseMode
from gateway.engines.model_info import ModelInfo
from gateway.scheduling.pool import Pool
from gateway.serving.weights.adapters import load_missed_adapters
from gateway.serving.weights.board import Board, Checkpoint
from gateway.serving.weights.members import Member, Members, Results, on_each
from gateway.serving.weights.versions import Versions

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_RENEW_SECONDS = 30
"""With no controls, a look only keeps the record alive in the store."""
_STATE_SECONDS = 5
_NAMES_KEPT = 16
_EXPECTED_SECONDS = 30
"""For this long, requests wait for an engine that another replica may be bringing up to date."""


class _Need(enum.Enum):
    NOTHING = ""
    WEIGHTS = "It is loading the current weights."
    RETRY = "It waits to try a failed load again."
    TRAINER = (
        "It has old weights, and this gateway has no path for the current ones. "
        "Load weights, or end the run with DELETE /weights."
    )
    RESUME = "The other engines are paused."


class Keeper:
    """Decides which of a model's healthy engines are in its pool.

    With `is_on` false there are no controls. Every engine then serves, whatever its weights.
    """

    def __init__(self, pool: Pool, *, is_on: bool) -> None:
        self.members = Members(pool)
        self.board = Board()
        self.versions = Versions(self.members, lambda: self.board.wanted)
        self._is_on = is_on
        self._info: asyncio.Future[ModelInfo] = asyncio.get_running_loop().create_future()
        self._root = ""
        self._has_record = asyncio.Event()
        self._has_record.set()
        self._has_news = asyncio.Event()
        if is_on:
            pool.watchers.append(self.look_soon)

    def set_model(self, info: ModelInfo, board: Board) -> None:
        """Engines then wait until `run` has read the board."""
        self.board, self._root = board, info.root
        self._has_record.clear()
        self._info.set_result(info)

    async def add(self, engine: Engine) -> None:
        await self._has_record.wait()
        engine.root = engine.root or self._root
        if self.board.wanted.first_root not in (None, engine.root):
            engine.first_weights = engine.root
            engine.note_weights(engine.weight_version)
        member = self.members.add(engine)
        if self._is_on:
            member.keep_out(member.why_out, is_expected=True)
            self.look_soon()
        else:
            member.let_in()

    def remove(self, engine: Engine) -> None:
        self.members.remove(engine)

    async def run(self) -> None:
        """Until this is cancelled."""
        info, board = await self._info, self.board
        try:
            await board.sync()
            # A model that is named by its folder has another name in another folder.
            if info.names[0] != info.root and not board.wanted.serial:
                await board.change(first_root=info.root)
            self._has_record.set()
            interval = _LOOK_SECONDS if self._is_on else _RENEW_SECONDS
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(interval):  # `wait_for` may swallow a cancel.
                        await self._has_news.wait()
                self._has_news.clear()
                await self._look()
        finally:
            await board.close()

    async def _look(self) -> None:
        try:
            await self.board.sync()
            if self._is_on and not self._is_settled():
                async with self.locked():
                    await self.settle()
        except Exception:  # With no keeper, no engine could ever join again.
            log.exception("Cannot bring the engines to the current weights.")

    @asynccontextmanager
    async def locked(self, *, needs_store: bool = False) -> AsyncIterator[None]:
        """As `Board.locked`. An update that a dead replica began is finished first."""
        board, members = self.board, self.members
        async with board.locked(needs_store=needs_store):
            members.behind = set(board.wanted.behind)
            try:
                if (checkpoint := board.wanted.loading) and list(members):
                    log.warning("Finishing a replica's update to %r.", checkpoint.version)
                    await self.update(checkpoint, "keep")
                yield
            finally:
                if not board.wanted.loading:
                    await board.change(behind=sorted(members.behind))

    async def settle(self) -> None:
        """Ask the engines what they have, and act on it. The board must be locked."""
        await self.read_engines()
        if self._is_abandoned():
            log.warning("No engine has the weights that were current. All serve what they have.")
            await self.forget()
        loading = [member for member in self.members if self._need(member) is _Need.WEIGHTS]
        await self._admit(but=loading)
        await on_each(loading, self._catch_up)
        await self._admit()

    async def read_engines(self) -> None:
        """What they last told may be a second old. Take a change of theirs for an update."""

        async def ask(member: Member) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_STATE_SECONDS):
                    await member.ask_state()

        await on_each(self.members, ask)
        if version := self.versions.new_version():
            await self.board.change(current=Checkpoint(version))
        for member in self.members:
            if member.seen_version not in (None, member.engine.weight_version):
                member.next_try = 0.0
                if not self.versions.source(member).path:  # A trainer's transfer has reached it.
                    self.members.behind.discard(member.name)
        self.versions.remember()

    async def update(self, checkpoint: Checkpoint, mode: PauseMode) -> Results[None]:
        """Load it on every engine. If none takes it, the old weights go on. Lock the board."""
        members, board = self.members, self.board
        # If we die now, nobody knows what any of them has, nor who paused it.
        in_doubt = members.behind | {member.name for member in members}
        await board.change(loading=checkpoint, behind=sorted(in_doubt))

        async def load(member: Member) -> None:
            await member.load(checkpoint, mode, keeps_pause=self.versions.has_current(member))
            members.behind.discard(member.name)

        results = await on_each(members, load)
        if done := results.done:
            members.behind |= {member.name for member in results.failed}
            if checkpoint.version in board.wanted.earlier:  # One that is away may have this name.
                members.behind |= set(members.pool.expected) - {member.name for member in done}
            earlier = [*board.wanted.earlier, checkpoint.version][-_NAMES_KEPT:]
            await board.change(loading=None, current=checkpoint, earlier=earlier)
            self.versions.remember()
            await self._admit(but=results.failed)
            await on_each(results.failed, lambda member: member.evict(results.failed[member]))
        else:
            await board.change(loading=None)
            await on_each(results.failed, lambda m: self._go_back(m, results.failed[m]))
        return results

    async def forget(self) -> None:
        """Let every engine serve what it has, but one that a failed load may have damaged."""
        members, wanted = self.members, self.board.wanted
        left = [*wanted.earlier, *(member.engine.weight_version for member in members)]
        await self.board.change(
            current=None,
            loading=None,
            earlier=list(dict.fromkeys(left))[-_NAMES_KEPT:],
            adapters={},
            has_trainer=False,
        )
        members.behind -= {member.name for member in members if member.is_untouched}
        self.versions.remember()
        self.place_all()

    def look_soon(self) -> None:
        self._has_news.set()

    def place_all(self, but: Collection[Member] = ()) -> None:
        """Let in each engine that needs nothing, and keep the others out."""
        now = asyncio.get_running_loop().time()
        for member in self.members:
            if member in but or (need := self._need(member)) is _Need.RETRY:
                continue
            if need is _Need.NOTHING:
                member.let_in()
            else:
                is_late = need is _Need.TRAINER and now > member.arrived + _EXPECTED_SECONDS
                member.keep_out(need.value, is_expected=not is_late)

    def _is_settled(self) -> bool:
        """Whether nothing calls for the lock, by what the engines last told."""
        wanted = self.board.wanted
        if wanted.loading:
            return not list(self.members)
        if self.versions.has_moved or self.members.behind != set(wanted.behind):
            return False
        for member in self.members:
            need = self._need(member)
            if (
                member.seen_version != member.engine.weight_version
                or need is _Need.WEIGHTS
                or member.is_serving != (need is _Need.NOTHING)
            ):
                return False
        self.place_all()
        return self.versions.new_version() is None and not self._is_abandoned()

    def _is_abandoned(self) -> bool:
        """Whether all engines have restarted, and we know of nobody who would update them."""
        late = asyncio.get_running_loop().time() - _EXPECTED_SECONDS
        waiting = [
            self._need(member) is _Need.TRAINER
            and member.arrived < late
            and not member.engine.paused
            for member in self.members
        ]
        return bool(waiting) and all(waiting) and not self.board.wanted.has_trainer

    def _need(self, member: Member) -> _Need:
        engine = member.engine
        if not self.versions.has_current(member):
            if self.versions.source(member).path:
                is_due = asyncio.get_running_loop().time() >= member.next_try
                return _Need.WEIGHTS if is_due else _Need.RETRY
            # One that only waits its turn in a trainer's own update goes on serving.
            has_restarted = not member.is_serving or engine.weight_version == engine.first_weights
            is_old = has_restarted and self.versions.is_replaced(engine.weight_version)
            if is_old or member.name in self.members.behind:
                return _Need.TRAINER
        if member.is_serving or engine.paused:
            return _Need.NOTHING
        others = [
            other.engine for other in self.members.serving if self.versions.has_current(other)
        ]
        return _Need.RESUME if others and all(each.paused for each in others) else _Need.NOTHING

    async def _catch_up(self, member: Member) -> None:
        member.keep_out(_Need.WEIGHTS.value, is_expected=not member.failures)
        self.members.behind.add(member.name)
        try:
            await member.load(self.versions.source(member), "keep", keeps_pause=False)
        except ControlError as error:
            lacks_controls = isinstance(error, ControlRefusedError) and member.is_untouched
            if self.board.wanted.current or not lacks_controls:
                log.warning("Engine %s cannot load the current weights: %s", member.name, error)
                await member.evict(error)
                return
        self.members.behind.discard(member.name)

    async def _go_back(self, member: Member, error: ControlError) -> None:
        """After an update that failed everywhere. A load may have failed half-way."""
        try:
            if not isinstance(error, ControlRefusedError):
                self.members.behind.add(member.name)
                if not (source := self.versions.source(member)).path:
                    raise error
                await member.load(source, "keep", keeps_pause=True)
                self.members.behind.discard(member.name)
            if self.versions.has_current(member):
                await member.resume_if_needed()
        except ControlError as second_error:
            self.members.behind.add(member.name)
            await member.evict(second_error)

    async def _admit(self, but: Collection[Member] = ()) -> None:
        """As `place_all`, but an engine first gets the adapters that it has missed."""
        self.place_all(but=[*but, *(joining := self._joining(but))])
        await load_missed_adapters(joining, self.board)
        self.place_all(but=[*but, *self._joining(but=joining)])  # Those wait for the next look.

    def _joining(self, but: Collection[Member]) -> list[Member]:
        outside = [member for member in self.members if not (member.is_serving or member in but)]
        return [member for member in outside if self._need(member) is _Need.NOTHING]
