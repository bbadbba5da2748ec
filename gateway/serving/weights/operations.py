"""A trainer's calls, each carried out on all of a model's engines, one call at a time."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from gateway.engines.base import FIRST_WEIGHTS
from gateway.engines.controls import (
    ControlRefusedError,
    Controls,
    ControlState,
    PauseMode,
    TransferCall,
)
from gateway.errors import ApiError, BadRequestError, no_engine
from gateway.serving.weights.board import Checkpoint
from gateway.serving.weights.keeper import Keeper
from gateway.serving.weights.members import Member, Results, on_each

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_ADAPTERS = 1024
_NAMED_IN_AN_ERROR = 8
_SILENT = "The engine does not answer."

_Order = Callable[[Controls], Awaitable[None]]


class Operations:
    """Each raises an `ApiError` that names the engines which failed. A 4xx changed nothing."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._members = keeper.members

    async def load_weights(self, path: str, version: str, mode: PauseMode) -> dict[str, str | None]:
        """For each engine, why it failed, or None. At least one has the new weights."""
        if version == FIRST_WEIGHTS and {each.engine.root for each in self._members} != {path}:
            message = "'default' names the weights that engines start with. Give another name."
            raise BadRequestError(message, "version")
        keeper = self._keeper
        async with self._locked(needs_store=True):
            await keeper.read_engines()
            results = await keeper.update(Checkpoint(version, path), mode)
        if not results.done:
            raise _error("No engine loaded the weights", results)
        log.info("%d engines have the weights %r.", len(results.done), version)
        outcomes: dict[str, str | None] = dict.fromkeys(self._members.pool.expected, _SILENT)
        outcomes.update((member.name, None) for member in results.done)
        outcomes.update((member.name, str(error)) for member, error in results.failed.items())
        return outcomes

    async def forget_weights(self) -> None:
        """Engines that join from now on serve what they started with."""
        async with self._locked(needs_store=True):
            await self._keeper.forget()

    async def name_weights(self, version: str) -> None:
        """Not on an engine that is out, whose weights are known to be others."""
        keeper = self._keeper
        async with self._locked():
            results = await on_each(
                self._members.serving, lambda member: member.engine.controls.name_weights(version)
            )
            if results.done:
                await keeper.board.change(current=Checkpoint(version))
                await keeper.read_engines()
        _require_all("Cannot name the weights", results)

    async def states(self) -> list[ControlState]:
        """Of the engines that serve and answer. This waits for no other call."""
        members = self._members.serving or list(self._members)
        results = await on_each(members, lambda member: member.ask_state())
        if not results.done:
            raise _error("Cannot ask the engines", results)
        return list(results.done.values())

    async def current_version(self) -> str:
        return self._keeper.versions.newest([state.weight_version for state in await self.states()])

    def describe(self) -> dict[str, Any]:
        """As `schemas.controls.EngineList`."""
        absent = dict.fromkeys(("url", "is_paused", "weight_version"), None)
        cards: dict[str, dict[str, Any]] = {
            name: absent | {"is_serving": False, "why_out": _SILENT, "adapters": []}
            for name in self._members.pool.expected
        }
        for member in self._members:
            engine = member.engine
            cards[member.name] = {
                "url": engine.url,
                "is_serving": member.is_serving,
                "why_out": None if member.is_serving else member.why_out,
                "is_paused": engine.paused,
                "weight_version": engine.weight_version,
                "adapters": engine.adapters,
            }
        current = self._keeper.board.wanted.current
        return {
            "version": current and current.version,
            "path": current and current.path,
            "engines": [{"name": name} | card for name, card in cards.items()],
        }

    async def pause(self, mode: PauseMode, clear_cache: bool) -> list[str]:
        """This and the next three return the names of the engines."""
        return await self._stop("pause", lambda each: each.pause(mode, clear_cache=clear_cache))

    async def sleep(self, level: int, mode: PauseMode) -> list[str]:
        return await self._stop("sleep", lambda each: each.sleep(level, mode))

    async def resume(self) -> list[str]:
        return await self._restart("resume", lambda each: each.resume())

    async def wake(self, tags: Sequence[str]) -> list[str]:
        return await self._restart("wake", lambda each: each.wake(tags))

    async def reset_prefix_cache(self, *, running: bool, external: bool) -> dict[str, bool]:
        """For each engine, whether it could."""

        async def reset(member: Member) -> bool:
            engine = member.engine
            is_reset = await engine.controls.reset_prefix_cache(running=running, external=external)
            if is_reset:
                engine.note_cache_reset()
            return is_reset

        done = _require_all("Cannot reset the cache", await on_each(self._members, reset))
        return {member.name: is_reset for member, is_reset in done.items()}

    async def load_adapter(self, name: str, path: str, in_place: bool) -> None:
        board = self._keeper.board
        async with self._locked():
            adapters = board.wanted.adapters | {name: path}
            if len(adapters) > MAX_ADAPTERS:
                message = f"There are {MAX_ADAPTERS} adapters already. Unload one."
                raise BadRequestError(message, "lora_name")
            results = await on_each(
                self._members.serving,
                lambda member: member.engine.controls.load_adapter(name, path, in_place=in_place),
            )
            if results.done:
                holders = sorted(member.name for member in results.done)
                await board.change(adapters=adapters, adapter_holders=holders)
                if in_place:  # Or they would serve the old contents under the same name.
                    await on_each(results.failed, lambda m: m.engine.controls.unload_adapter(name))
        _require_all("Cannot load the adapter", results)

    async def unload_adapter(self, name: str) -> None:
        board = self._keeper.board
        async with self._locked():
            await on_each(self._members, lambda member: member.engine.refresh_adapters())
            holders = [member for member in self._members if name in member.engine.adapters]
            if name in board.wanted.adapters:
                kept = {key: path for key, path in board.wanted.adapters.items() if key != name}
                await board.change(adapters=kept)
            elif not holders:
                raise ApiError(404, "model_not_found", "No engine has this adapter.", "lora_name")
            results = await on_each(holders, lambda m: m.engine.controls.unload_adapter(name))
        if holders:
            _require_all("Cannot unload the adapter", results)

    async def world_size(self, *, include_dp: bool) -> int:
        results = await on_each(
            self._only_engine(), lambda each: each.engine.controls.world_size(include_dp=include_dp)
        )
        return sum(_require_all("Cannot ask the engine", results).values())

    async def transfer(self, call: TransferCall, body: Mapping[str, Any]) -> None:
        async with self._locked():
            results = await on_each(
                self._only_engine(), lambda member: member.engine.controls.transfer(call, body)
            )
            if call == "finish_weight_update":
                await self._keeper.settle()
        _require_all("The transfer failed", results)

    @asynccontextmanager
    async def _locked(self, *, needs_store: bool = False) -> AsyncIterator[None]:
        async with self._keeper.locked(needs_store=needs_store):
            await self._keeper.board.change(has_trainer=True)
            yield

    def _only_engine(self) -> list[Member]:
        if len(self._members.pool.expected) > 1:
            raise BadRequestError(
                "Each engine needs its own ranks in a weight transfer. Call this route on each of "
                "those that GET /engines lists.",
                code="several_engines",
            )
        return list(self._members)

    async def _stop(self, verb: str, order: _Order) -> list[str]:
        async with self._locked():
            results = await on_each(self._members, lambda member: order(member.engine.controls))
        return [member.name for member in _require_all(f"Cannot {verb}", results)]

    async def _restart(self, verb: str, order: _Order) -> list[str]:
        """An engine that failed an update is paused, so that no replica uses it. It stays so."""
        keeper = self._keeper
        async with self._locked():
            await keeper.read_engines()
            members = [
                member for member in self._members if not keeper.versions.is_outdated(member)
            ]
            results = await on_each(members, lambda member: order(member.engine.controls))
        keeper.look_soon()
        return [member.name for member in _require_all(f"Cannot {verb}", results)]


def _require_all(doing: str, results: Results[T]) -> dict[Member, T]:
    if results.failed or not results:
        raise _error(doing, results)
    return results.done


def _error(doing: str, results: Results[Any]) -> ApiError:
    if not results:
        return no_engine()
    failed = results.failed
    causes = [f"{member.name}: {str(error).rstrip('.')}." for member, error in failed.items()]
    message = f"{doing}. {' '.join(causes[:_NAMED_IN_AN_ERROR])}"
    if len(causes) > _NAMED_IN_AN_ERROR:
        message += f" {len(causes) - _NAMED_IN_AN_ERROR} more engines failed."
    if results.done:
        message += " The other engines did it."
    elif all(isinstance(error, ControlRefusedError) for error in failed.values()):
        return BadRequestError(message, code="engine_refused")
    return ApiError(502, "engine_failed", message)
