"""Ids in, text out, one id at a time.

One rule explains it all: a stream's text is its tokens' bytes, joined and decoded as UTF-8 with
replacement. The state is at most three bytes of an unfinished character, plus any text that could
still become a stop string, so the work for a token does not depend on what came before.
"""

from __future__ import annotations

from codecs import utf_8_decode
from collections.abc import Sequence
from itertools import filterfalse

from detok.stops import StopMatcher
from detok.table import Shortcuts, View

_NO_SHORTCUTS: Shortcuts = {}


class Stream:
    """Decodes one output, an id at a time. `Tokenizer.stream` makes one."""

    __slots__ = (
        "_ids_before_stops",
        "_opening",
        "_pending",
        "_ready",
        "_shortcuts",
        "_stops",
        "_view",
        "stopped",
    )

    def __init__(
        self, view: View, prompt_ids: Sequence[int], stop: Sequence[str], min_tokens: int
    ) -> None:
        self._view = view
        self._pending = _unfinished_bytes(view, prompt_ids)
        self._opening = None
        if view.table.opening and not _has_ordinary_token(view, prompt_ids):
            self._opening = view.table.opening
        self._stops = StopMatcher(stop) if stop else None
        self._ids_before_stops = min_tokens
        self._ready = view.unready
        self._shortcuts = _NO_SHORTCUTS
        self.stopped: str | None = None
        """The stop string that matched. Once it is set, the stream gives no more text."""

    def push(self, token_id: int) -> str:
        """Take one id and return the text that became certain, which is often ""."""
        # The usual token costs one list lookup: a stream with any state to consult points
        # `_ready` at a list of None rather than test that state here.
        try:
            text = self._ready[token_id]
        except IndexError:
            text = None
        if text is None or token_id < 0:
            # Part of a character costs one more lookup, if any stream has been this way before.
            shortcut = self._shortcuts.get(token_id)
            if shortcut is None:
                return self._push_with_state(token_id)
            text, self._pending, self._ready, self._shortcuts = shortcut
        return text

    def peek(self, token_id: int) -> str | None:
        """The text of an id that `push` would give at once, changing nothing. None if unsure."""
        return self._ready[token_id] if 0 <= token_id < len(self._ready) else None

    def flush(self) -> str:
        """End the stream and return what was held back. A cut character gives one U+FFFD."""
        if self.stopped is not None:
            return ""
        text, self._pending = self._pending.decode(errors="replace"), b""
        self._shortcuts = _NO_SHORTCUTS
        if self._stops is None:
            return text
        text = self._stops.feed(text, self._ids_before_stops < 0) + self._stops.flush()
        self.stopped = self._stops.matched
        return text

    def _push_with_state(self, token_id: int) -> str:
        view = self._view
        text = view.ready[token_id] if 0 <= token_id < len(view.ready) else None
        stands_alone = not (self._pending or self._opening)
        if text is None or not stands_alone:
            data = view.bytes_of(token_id)
            if self._opening and data:
                data, self._opening = self._opening(token_id), None
            data = self._pending + data
            text, used = utf_8_decode(data, "replace", False)
            self._pending = data[used:]
            stands_alone &= not self._pending
            if stands_alone and token_id < len(view.ready):
                view.ready[token_id] = text

        stops = self._stops
        if stops is None:
            self._remember(token_id, text, stands_alone)
            return text
        if self.stopped is not None:
            return ""
        self._ids_before_stops -= 1
        if token_id in view.kept and not stops.could_hold(text):
            return stops.flush() + text
        text = stops.feed(text, self._ids_before_stops < 0)
        self.stopped = stops.matched
        return text

    def _remember(self, token_id: int, text: str, stands_alone: bool) -> None:
        """Set `push` up for the state that `token_id` has led to, and note the way there."""
        if self._opening:
            return
        view, before = self._view, self._shortcuts
        self._ready = view.unready if self._pending else view.ready
        if view.room <= 0:
            self._shortcuts = view.shortcuts.get(self._pending, _NO_SHORTCUTS)
            return
        self._shortcuts = view.shortcuts.setdefault(self._pending, {})
        if not stands_alone and before is not _NO_SHORTCUTS and token_id < len(view.ready):
            view.room -= 1
            before[token_id] = (text, self._pending, self._ready, self._shortcuts)


def _unfinished_bytes(view: View, prompt_ids: Sequence[int]) -> bytes:
    """The start of a character that the prompt leaves open. It belongs to the output."""
    tail = b""
    for token_id in reversed(prompt_ids):
        tail = view.bytes_of(token_id) + tail
        if len(tail) >= 3:
            break
    tail = tail[-3:]
    return tail[utf_8_decode(tail, "replace", False)[1] :]


def _has_ordinary_token(view: View, prompt_ids: Sequence[int]) -> bool:
    return any(map(view.bytes_of, filterfalse(view.table.special.__contains__, prompt_ids)))
