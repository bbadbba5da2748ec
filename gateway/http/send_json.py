"""Answers with a JSON value of any size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gateway.http.exchange import Exchange
from gateway.pacing import take_turn
from gateway.serving.json_text import to_json
from gateway.serving.long_values import MARK, PIECE_BYTES, LongValues

_WHOLE_REPLY_BYTES = 1 << 20


async def send_json(
    exchange: Exchange, value: Any, long_values: LongValues, headers: Mapping[str, str] = {}
) -> None:
    """Answer with `value`. A reply of over a megabyte is chunked, at the pace of its reader."""
    data = to_json(value)
    if len(data) > _WHOLE_REPLY_BYTES or MARK in data:
        unsent = bytearray()
        for piece in long_values.fill_in(data):
            unsent += piece
            if len(unsent) > (PIECE_BYTES if exchange.status else _WHOLE_REPLY_BYTES):
                if not exchange.status:
                    await exchange.start(200, {"content-type": "application/json", **headers})
                await exchange.add(bytes(unsent))
                unsent.clear()
            await take_turn()
            exchange.check_connected()
        data = bytes(unsent)
    if exchange.status:
        await exchange.end(data)
    else:
        await exchange.reply(data, 200, headers)
