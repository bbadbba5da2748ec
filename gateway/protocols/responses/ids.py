"""The ids of responses and their items. An item's id names its response, and its place there."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from gateway.serving.json_text import new_id

Side = Literal["input", "output"]

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_(in)?([0-9]{1,9})")


class Place(NamedTuple):
    """Where an item is: in which list of which response, and at which position."""

    response_id: str
    side: Side
    position: int


def new_response_id() -> str:
    return f"resp_{new_id()}"


def item_id(prefix: str, place: Place) -> str:
    side = "in" if place.side == "input" else ""
    return f"{prefix}_{place.response_id.removeprefix('resp_')}_{side}{place.position}"


def place_of(item_id: str | None) -> Place | None:
    """None for an id that another server made."""
    if not (found := _ITEM_ID.fullmatch(item_id or "")):
        return None
    return Place(f"resp_{found[1]}", "input" if found[2] else "output", int(found[3]))
