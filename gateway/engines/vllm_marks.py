"""Tells which weights sampled a stock vLLM's ids, though another may pause and update it.

vLLM names the weights only in a reply's last chunk, which a killed engine or a stop string matched
here never sends. But an update takes a pause, and so silences the whole engine. So while ids follow
each other closely, they pass. After a silence they are kept back, and the engine is asked for its
version. Its answer is theirs too: an update takes several calls, and cannot outrun a prompt ask.

That fails if the gateway did not run at the time, or if ids were kept for as long as a load takes.
The kept ids are then dropped, and their request goes on as after a pause. Only a request that
cannot gets them with None for a version, until its last chunk tells it. So do all if the version
changed with no silence, or if nobody answers.
"""

from __future__ import annotations

import asyncio
import math
from time import monotonic
from typing import NamedTuple

from gateway.engines.base import PAUSED, Delta, Engine, Origin

SILENCE = 0.04
"""No update is quicker than this, as vLLM's pause alone takes half of it."""

_LONG_SILENCE = 0.1
"""If the version has changed and there was such a silence, then that is where it changed."""
_TICK = 0.02
_TWO_UPDATES = 0.5
"""An engine that was seen frozen does not resume, sample and load again in less time."""


class Output:
    """One request's ids, on their way from the engine's reply to the listener."""

    __slots__ = ("can_restart", "confirmed", "delivered", "id", "kept", "kept_since")

    def __init__(self, request_id: str, *, can_restart: bool = False) -> None:
        self.id = request_id
        self.can_restart = can_restart
        self.kept: list[Delta] = []
        self.kept_since = 0.0
        """None of `kept` arrived before this."""
        self.delivered = 0
        self.confirmed = 0
        """How many of the delivered ids an answer has borne out."""


class Ask(NamedTuple):
    """What had arrived when the engine was asked. The answer speaks for no later id."""

    sent: float
    outputs: list[tuple[Output, int, int]]
    """Each with its delivered ids and its kept deltas."""
    was_silent: bool
    changes: int


class WeightMarks:
    """Passes one engine's deltas on, with a mark before each change of weights. It does no I/O."""

    def __init__(self, engine: Engine) -> None:
        self.version: str | None = engine.weight_version
        """Of the ids that are delivered now."""
        self.changes = 0
        self.has_news = asyncio.Event()
        """Set when the engine should be asked at once."""
        self._engine = engine
        self._outputs: set[Output] = set()
        self._longest_gap = math.inf
        """0 while deltas are kept. Infinite for an engine that cannot be asked."""
        self._is_frozen = self._had_long_silence = False
        self._arrived = self._silence_ended = self._confirmed = 0.0
        self._lagged = self._stalled = -math.inf
        self._tick_due: float | None = None

    @property
    def is_keeping(self) -> bool:
        return not self._longest_gap

    @property
    def has_kept(self) -> bool:
        return any(output.kept for output in self._outputs)

    def set_askable(self, is_askable: bool) -> None:
        if not is_askable:
            self.give_up()
            self._longest_gap = math.inf
        elif self._longest_gap == math.inf:
            self._longest_gap = SILENCE

    def open(self, output: Output) -> None:
        self._outputs.add(output)
        if self.changes or self.version != self._engine.weight_version:
            self._mark(output, 0, self.version)

    def close(self, output: Output) -> None:
        """What is still kept is dropped. No client has seen it, so another engine can redo it."""
        self._outputs.discard(output)

    def take(self, output: Output, delta: Delta) -> None:
        """The hot path, for a delta that is not the last. It stands in for `Engine._deliver`."""
        engine, now = self._engine, monotonic()
        if now - self._arrived < self._longest_gap:
            self._arrived = engine.last_output = now
            output.delivered += len(delta.token_ids)
            if listener := engine._listeners.get(output.id):
                listener(delta, now)
        else:
            self._keep(output, delta, now)

    def take_last(self, output: Output, delta: Delta, spans: list[tuple[int, str | None]]) -> None:
        """`spans` are the engine's own starts and versions, which settle the whole output."""
        now = monotonic()
        if not spans and now - self._arrived >= self._longest_gap:
            self._keep(output, delta, now)
            return
        if spans and (self.changes or spans != [(0, self.version)]):
            self._engine._tell(output.id, Origin([*spans]))
        if now - self._arrived < self._longest_gap:  # Or it would hide a silence from the others.
            self._arrived = now
        self.close(output)
        if delta.token_ids or delta.finish_reason:
            output.kept.append(delta)
        self._release(output, len(output.kept))

    def keep_all(self) -> None:
        """The weights may be about to change."""
        if self._longest_gap != math.inf:
            self._longest_gap = 0
            self.has_news.set()

    def watch_for_silence(self) -> None:
        """Call it with each request. It goes on for as long as the engine has any."""
        if self._tick_due is None and self._longest_gap != math.inf:
            self._schedule_tick()

    def ask(self) -> Ask:
        now = monotonic()
        self._had_long_silence |= now - self._arrived >= _LONG_SILENCE
        outputs = [(output, output.delivered, len(output.kept)) for output in self._outputs]
        return Ask(now, outputs, now - self._arrived >= SILENCE, self.changes)

    def answer(self, ask: Ask, version: str, is_paused: bool) -> None:
        if ask.changes != self.changes:  # It may be older than what was learned meanwhile.
            self.has_news.set()
            return
        self._note_lag()
        self._had_long_silence |= monotonic() - self._arrived >= _LONG_SILENCE
        if version != self.version:
            lag = self._stalled if self._is_frozen else self._lagged
            if not self._had_long_silence:
                self._doubt_unconfirmed()
            before_the_load = monotonic() - _LONG_SILENCE
            may_be_old = any(o.kept and o.kept_since <= before_the_load for o in self._outputs)
            if lag >= self._confirmed or may_be_old:
                self._restart_kept()
                self.give_up()
            self._change(version)
            self._had_long_silence = False
        for output, delivered, kept in ask.outputs:
            output.confirmed = max(output.confirmed, delivered + self._release(output, kept))
            output.kept_since = max(output.kept_since, ask.sent)
        self._confirmed = ask.sent
        self._had_long_silence &= self._silence_ended > ask.sent  # It may be newer than the answer.
        self._is_frozen = is_paused and ask.was_silent and self._arrived <= ask.sent
        is_steady = self._silence_ended <= ask.sent and monotonic() - self._arrived < SILENCE
        if self.is_keeping and is_steady and not (is_paused or self._engine.paused):
            self._longest_gap = SILENCE
            self._release_all()

    def trust(self, version: str) -> None:
        """The engine has loaded these weights while paused, and none of its ids is kept."""
        self._change(version)
        for output in self._outputs:
            output.confirmed = output.delivered

    def give_up(self) -> None:
        """Deliver what is kept, with no version."""
        if self.has_kept:
            self._change(None)
            self._release_all()

    def lose_track(self) -> None:
        """An engine that cannot be asked has changed its weights, and may again."""
        self._doubt_unconfirmed()
        self._change(None)

    def _keep(self, output: Output, delta: Delta, now: float) -> None:
        if now - self._arrived >= SILENCE:
            self._silence_ended = now
        self._had_long_silence |= now - self._arrived >= _LONG_SILENCE
        self._arrived = self._engine.last_output = now
        if not output.kept:
            output.kept_since = now
        output.kept.append(delta)
        self.keep_all()

    def _release(self, output: Output, count: int) -> int:
        deltas, output.kept = output.kept[:count], output.kept[count:]
        ids = sum(len(delta.token_ids) for delta in deltas)
        output.delivered += ids
        if deltas:
            self._engine._deliver(deltas)
        return ids

    def _release_all(self) -> None:
        for output in list(self._outputs):
            self._release(output, len(output.kept))

    def _restart_kept(self) -> None:
        for output in list(self._outputs):
            if output.kept and output.can_restart:
                output.kept.clear()
                self.close(output)
                self._engine.give_up(output.id, PAUSED)

    def _doubt_unconfirmed(self) -> None:
        for output in list(self._outputs):
            if output.confirmed < output.delivered:
                self._mark(output, output.confirmed, None)
                output.confirmed = output.delivered

    def _change(self, version: str | None) -> None:
        self.version = version
        self.changes += 1
        for output in list(self._outputs):
            self._mark(output, output.delivered, version)

    def _mark(self, output: Output, start: int, version: str | None) -> None:
        self._engine._tell(output.id, Origin([(start, version)]))

    def _schedule_tick(self) -> None:
        self._tick_due = monotonic() + _TICK
        asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        """An ask in the silence confirms the ids before it, and shows the pause."""
        self._note_lag()
        self._tick_due = None
        if self._engine.load:
            self._schedule_tick()
            if monotonic() - self._arrived >= SILENCE and not self.is_keeping:
                self.keep_all()

    def _note_lag(self) -> None:
        now = monotonic()
        lateness = 0.0 if self._tick_due is None else now - self._tick_due
        if lateness >= SILENCE:
            self._lagged = now
        if lateness >= _TWO_UPDATES:
            self._stalled = now
