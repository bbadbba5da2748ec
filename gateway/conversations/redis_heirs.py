"""What both of Redis's scripts need to follow a key into its team. See `redis_heirs.lua`."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from time import monotonic

HEIR_SECONDS = 1800
"""How long calls in a key's name go to its team: beyond a rollout, and the longest requests."""


def script_beside(module_path: str) -> bytes:
    """A module's Lua half."""
    paths = (Path(__file__), Path(module_path))
    return b"".join(path.with_suffix(".lua").read_bytes() for path in paths)


class LoneKeys:
    """When this replica last learned that each key is in no team."""

    def __init__(self) -> None:
        self._started = monotonic()
        self._since: dict[str, float] = {}

    def add(self, keys: Iterable[str]) -> None:
        self._since.update(dict.fromkeys(keys, monotonic()))

    def milliseconds(self, owner: str) -> int:
        return int(1000 * (monotonic() - self._since.get(owner, self._started)))
