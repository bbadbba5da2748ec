"""Gives an engine that joins the adapters that were loaded while it was away."""

from __future__ import annotations

import logging
from contextlib import suppress

from gateway.engines.controls import ControlError
from gateway.serving.weights.board import Board
from gateway.serving.weights.members import Member, on_each

log = logging.getLogger(__name__)


async def load_missed_adapters(members: list[Member], board: Board) -> None:
    """The board must be locked. An engine that is new to us may long have served a replica."""
    wanted = board.wanted

    async def load(member: Member) -> None:
        engine = member.engine
        await engine.refresh_adapters()
        for name, path in wanted.adapters.items():
            is_there = name in engine.adapters
            if is_there and member.name in wanted.adapter_holders:
                continue
            try:
                await engine.controls.load_adapter(name, path, in_place=is_there)
            except ControlError as error:  # It then gets no request for that adapter.
                log.warning("Engine %s cannot load the adapter %r: %s", member.name, name, error)
                if is_there:
                    with suppress(ControlError):
                        await engine.controls.unload_adapter(name)

    if wanted.adapters:
        done = {member.name for member in (await on_each(members, load)).done}
        await board.change(adapter_holders=sorted(done.union(wanted.adapter_holders)))
