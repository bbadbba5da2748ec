"""Lets an engine serve only with the current weights, and loads them on one that lacks them."""

from __future__ import annotations

import asyncio
import enum
import logging
from contextlib import suppress

from gateway.engines.base import Engine
from gateway.engines.controls import ControlError, ControlRefusedError, PauseMode
from gateway.engines.model_info import ModelInfo
from gateway.scheduling.pool import Pool
from gateway.serving.weights.board import Board, Checkpoint
from gateway.serving.weights.members import Member, Members, Results, on_each
from gateway.serving.weights.versions import Versions

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.5
_STATE_SECONDS = 5
_NAMES_KEPT = 16
_EXPECTED_SECONDS = 30
"""For this long, requests wait for an engine that another replica may be bringing up to date."""


class _Need(enum.Enum):
    NOTHING = ""
    WEIGHTS = "It is loading the current weights."
    RETRY = "It waits to try a failed load again."
    TRAINER = "It has old weights, and this gateway has no path for the current ones."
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
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._has_news.wait(), _LOOK_SECONDS)
                self._has_news.clear()
                await self._look()
        finally:
            await board.close()

    async def _look(self) -> None:
        try:
            await self.board.sync()
            if self._is_on and not self._is_settled():
                async with self.board.locked():
                    await self.settle()
        except Exception:  # With no keeper, no engine could ever join again.
            log.exception("Cannot bring the engines to the current weights.")

    async def settle(self) -> None:
        """Ask the engines what they have, and act on it. The board must be locked."""
        if checkpoint := self.board.wanted.loading:
            log.warning("Finishing the update to %r that a replica began.", checkpoint.version)
            await self.update(checkpoint, "keep", is_taken_over=True)
        await self.read_engines()
        loading = [member for member in self.members if self._need(member) is _Need.WEIGHTS]
        self.place_all(but=loading)
        await on_each(loading, self._catch_up)
        await on_each([m for m in self.members if not m.is_serving], self._load_adapters)
        self.place_all()

    async def read_engines(self) -> None:
        """What they last told may be a second old. Take a change of theirs for an update."""

        async def ask(member: Member) -> None:
            with suppress(TimeoutError):
                await asyncio.wait_for(member.ask_state(), _STATE_SECONDS)

        await on_each(self.members, ask)
        if version := self.versions.new_version():
            await self.board.change(current=Checkpoint(version))
        for member in self.members:
            if member.seen_version not in (None, member.engine.weight_version):
                self.members.behind.discard(member.name)
                member.next_try = 0.0
        self.versions.remember()

    async def update(
        self, checkpoint: Checkpoint, mode: PauseMode, *, is_taken_over: bool = False
    ) -> Results[None]:
        """Load it on every engine. If none takes it, the old weights go on. Lock the board."""
        members, board = self.members, self.board
        await board.change(loading=checkpoint)

        async def load(member: Member) -> None:
            keeps_pause = self.versions.has_current(member) and not is_taken_over
            await member.load(checkpoint, mode, keeps_pause=keeps_pause)
            members.behind.discard(member.name)

        results = await on_each(members, load)
        if done := results.done:
            members.behind |= {member.name for member in results.failed}
            if checkpoint.version in board.wanted.earlier:  # One that is away may have this name.
                members.behind |= set(members.pool.expected) - {member.name for member in done}
            earlier = [*board.wanted.earlier, checkpoint.version][-_NAMES_KEPT:]
            await board.change(loading=None, current=checkpoint, earlier=earlier)
            self.versions.remember()
            await on_each([m for m in done if not m.is_serving], self._load_adapters)
            self.place_all(but=list(results.failed))
            await on_each(results.failed, lambda member: member.evict(results.failed[member]))
        else:
            await board.change(loading=None)
            await on_each(results.failed, lambda m: self._go_back(m, results.failed[m]))
        return results

    async def forget(self) -> None:
        """Let every engine serve what it has, but one that a failed load may have damaged."""
        await self.board.change(current=None, loading=None, adapters={})
        self.members.behind &= {member.name for member in self.members if member.failures}
        self.versions.remember()
        self.place_all()

    def look_soon(self) -> None:
        self._has_news.set()

    def place_all(self, but: list[Member] | None = None) -> None:
        """Let in each engine that needs nothing, and keep the others out."""
        now = asyncio.get_running_loop().time()
        for member in self.members:
            if member in (but or ()) or (need := self._need(member)) is _Need.RETRY:
                continue
            if need is _Need.NOTHING:
                member.let_in()
            else:
                is_late = need is _Need.TRAINER and now > member.arrived + _EXPECTED_SECONDS
                member.keep_out(need.value, is_expected=not is_late)

    def _is_settled(self) -> bool:
        """Whether nothing calls for the lock, by what the engines last told."""
        if self.board.wanted.loading or self.versions.has_moved:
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
        return self.versions.new_version() is None

    def _source(self, member: Member) -> Checkpoint:
        """The weights that it should have."""
        engine = member.engine
        return self.board.wanted.current or Checkpoint(engine.first_weights, engine.root)

    def _need(self, member: Member) -> _Need:
        engine = member.engine
        if not self.versions.has_current(member):
            if self._source(member).path:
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
            await member.load(self._source(member), "keep", keeps_pause=False)
        except ControlError as error:
            log.warning("Engine %s cannot load the current weights: %s", member.name, error)
            await member.evict(error)
        else:
            self.members.behind.discard(member.name)

    async def _go_back(self, member: Member, error: ControlError) -> None:
        """After an update that failed everywhere. A load may have failed half-way."""
        try:
            if not isinstance(error, ControlRefusedError):
                self.members.behind.add(member.name)
                if not (source := self._source(member)).path:
                    raise error
                await member.load(source, "keep", keeps_pause=True)
                self.members.behind.discard(member.name)
            if self.versions.has_current(member):
                await member.resume_if_needed()
        except ControlError as second_error:
            self.members.behind.add(member.name)
            await member.evict(second_error)

    async def _load_adapters(self, member: Member) -> None:
        """An engine that was out may have missed new contents under a name that it has."""
        if self._need(member) is not _Need.NOTHING:
            return
        controls = member.engine.controls
        for name, path in self.board.wanted.adapters.items():
            try:
                await controls.load_adapter(name, path, in_place=name in member.engine.adapters)
            except ControlError as error:  # It then gets no request for that adapter.
                log.warning("Engine %s cannot load the adapter %r: %s", member.name, name, error)
                with suppress(ControlError):
                    await controls.unload_adapter(name)
