"""Which weights are the current ones, and which are known to be old.

The current weights are those of the last update. One that did not come through this gateway's
record, but from a trainer or from a replica that shares no store, shows as an engine whose version
changes. We then know the new name and no path. So an engine with weights that are known to be old
stays out until someone else updates it, and the others serve.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import count

from gateway.engines.base import FIRST_WEIGHTS
from gateway.serving.weights.board import Checkpoint, Wanted
from gateway.serving.weights.members import Member, Members


class Versions:
    """Names have no order of their own, so this remembers in which order they were seen."""

    def __init__(self, members: Members, wanted: Callable[[], Wanted]) -> None:
        self._members = members
        self._wanted = wanted
        self._known: Checkpoint | None = None
        self._order = count()
        self._first_seen = {FIRST_WEIGHTS: next(self._order)}

    @property
    def has_moved(self) -> bool:
        """Whether the record names other weights than it did at the last `remember`."""
        return self._wanted().current != self._known

    def new_version(self) -> str | None:
        """The name of weights that reached an engine some other way, and are now the current."""
        wanted = self._wanted()
        current = wanted.current
        # An engine may have taken one of a replica's updates, and missed the next.
        # With no current weights, these are what a run that has ended left behind.
        missed = wanted.earlier if self.has_moved or current is None else []
        is_served = any(map(self.has_current, self._members)) and current is not None
        for member in self._members:
            engine = member.engine
            version = engine.weight_version
            has_changed = member.seen_version not in (None, version)
            if version in (engine.first_weights, current and current.version) or (
                version in missed and (self.has_moved or not has_changed)
            ):
                continue
            if has_changed or not (is_served or engine.paused or self.is_replaced(version)):
                return version
        return None

    def remember(self) -> None:
        for member in self._members:
            member.seen_version = member.engine.weight_version
            self._first_seen.setdefault(member.seen_version, next(self._order))
        if (current := self._wanted().current) and current != self._known:
            self._first_seen[current.version] = next(self._order)
        self._known = current

    def is_replaced(self, version: str) -> bool:
        """Whether an engine had these weights before the current ones came."""
        current, seen = self._wanted().current, self._first_seen
        return bool(current and version in seen and seen[version] < seen.get(current.version, 0))

    def has_current(self, member: Member) -> bool:
        current, engine = self._wanted().current, member.engine
        is_named = current is None or engine.weight_version == engine.version_named(current.version)
        return is_named and member.name not in self._members.behind

    def source(self, member: Member) -> Checkpoint:
        """The weights that it should have. `default` is each engine's own folder."""
        current = self._wanted().current
        if current is None or current.version == FIRST_WEIGHTS:
            return Checkpoint(FIRST_WEIGHTS, member.engine.root)
        return current

    def newest(self, versions: list[str]) -> str:
        return max(versions, key=lambda version: self._first_seen.get(version, math.inf))

    def is_outdated(self, member: Member) -> bool:
        is_old = self.is_replaced(member.engine.weight_version) and not self.has_current(member)
        return is_old or member.name in self._members.behind
