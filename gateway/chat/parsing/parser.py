"""The `ReplyParser` of every syntax. It makes marked text of the ids, for a reader."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from detok import Tokenizer
from detok.stops import StopMatcher
from gateway.chat.events import PartEvent
from gateway.chat.parsing.base import ParsingPlan, TextOptions
from gateway.chat.parsing.cursor import Cursor, Reading
from gateway.chat.parsing.marks import CUT, END, Marks
from gateway.chat.parsing.parts import Parts, PartWriter


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplySyntax:
    """All that it takes to parse the replies to one request."""

    tokenizer: Tokenizer
    marks: Marks
    read: Callable[[Parts, Cursor], Reading[None]]
    prompt_ids: Sequence[int]
    options: TextOptions
    tags: Collection[str] = ()
    """A stop string that has one of these spells a delimiter, and so matches anywhere."""
    max_calls: int | None = None
    holds_space: bool = True

    def plan(self) -> ParsingPlan:
        stops, tags = self.options.stop, self.tags
        anywhere = [stop for stop in stops if any(tag in stop for tag in tags)]
        in_content = [stop for stop in stops if stop not in anywhere]
        make = partial(SyntaxParser, self, list(map(self.marks.mark, anywhere)), in_content)
        return ParsingPlan(make, make_stop_watcher=make if stops else None)


class SyntaxParser:
    """Parses one choice. A second one, as its `StopWatcher`, ends the choice at a stop string."""

    __slots__ = (
        "_cursor",
        "_ids_before_stops",
        "_is_ahead",
        "_is_direct",
        "_is_thinking",
        "_marks",
        "_parts",
        "_special_ids",
        "_stops",
        "_stream",
        "_syntax",
        "reasoning_tokens",
        "stopped",
    )

    def __init__(
        self, syntax: ReplySyntax, stops_anywhere: list[str], stops_in_content: list[str]
    ) -> None:
        marks, options = syntax.marks, syntax.options
        self.reasoning_tokens = 0
        self.stopped: str | None = None
        self._syntax = syntax
        self._marks = marks.by_id
        self._special_ids = syntax.tokenizer.special_ids
        self._stream = syntax.tokenizer.stream(syntax.prompt_ids)
        self._stops = StopMatcher(stops_anywhere) if stops_anywhere else None
        self._ids_before_stops = options.min_tokens if options.stop else None
        self._parts = PartWriter(
            options,
            marks.spellings_without_special if options.skip_special_tokens else marks.spellings,
            stops=stops_in_content,
            max_calls=syntax.max_calls,
            holds_space=syntax.holds_space,
        )
        self._cursor = Cursor(partial(syntax.read, self._parts))
        self._is_ahead = False
        """`grow` has read the first id of the next step."""
        self._is_direct = False
        """The reader passes text straight to the open part, and `_is_thinking` is up to date."""
        self._is_thinking = False

    @property
    def has_called(self) -> bool:
        return self._parts.has_called

    @property
    def has_whole_call(self) -> bool:
        return self._parts.has_whole_call

    def feed(self, token_ids: Sequence[int], text: str) -> list[PartEvent]:
        self._read(token_ids[1:] if self._is_ahead else token_ids)
        self._is_ahead = self._is_direct = False
        return self._parts.events.take()

    def grow(self, token_id: int) -> str:
        # Most ids are a word in the middle of a text. They need not visit the reader or the parts.
        if self._is_direct and token_id not in self._marks and token_id not in self._special_ids:
            text = self._stream.peek(token_id)
            if text and not text[-1].isspace() and self._cursor.pass_over(text):
                self.reasoning_tokens += self._is_thinking
                return text
        parts = self._parts
        self._read((token_id,))
        text = parts.events.take_growth()
        self._is_ahead = not text
        self._is_direct = self._cursor.is_passing_to(parts.direct_entry())
        self._is_thinking = parts.is_thinking
        return text

    def finish(self, token_ids: Sequence[int], text: str, *, is_whole: bool) -> list[PartEvent]:
        events = self.feed(token_ids, text)
        self._feed_until_stop(self._stream.flush())
        held = self._stops.flush() if self._stops else ""
        self._cursor.feed(held + (END if is_whole else CUT))
        self._parts.finish()
        self.stopped = self.stopped or self._parts.stopped
        return events + self._parts.events.take()

    def push(self, token_id: int) -> str:
        self.feed((token_id,), "")
        return ""

    def flush(self) -> str:
        return ""

    def _read(self, token_ids: Sequence[int]) -> None:
        parts = self._parts
        for token_id in token_ids:
            if token_id in self._marks:
                text = self._stream.flush() + self._marks[token_id]
            elif token_id in self._special_ids:
                text = self._text_of_special(token_id)
            else:
                text = self._stream.push(token_id)
            was_thinking = parts.is_thinking
            if self._ids_before_stops is not None:
                self._ids_before_stops -= 1
                parts.may_stop = self._ids_before_stops < 0
                self._feed_until_stop(text)
            elif text:
                self._cursor.feed(text)
            if was_thinking or parts.is_thinking:
                self.reasoning_tokens += 1

    def _text_of_special(self, token_id: int) -> str:
        """One that is no delimiter. In a call it is part of a value, so it is never skipped."""
        syntax, parts = self._syntax, self._parts
        spelling = syntax.tokenizer.token_bytes(token_id).decode(errors="replace")
        if not syntax.options.skip_special_tokens:
            return self._stream.flush() + spelling
        if parts.is_in_call:
            return self._stream.flush() + syntax.marks.mark_special(spelling)
        return ""

    def _feed_until_stop(self, text: str) -> None:
        if self.stopped is not None:
            return
        if self._stops is not None:
            text = self._stops.feed(text, self._parts.may_stop)
            if (matched := self._stops.matched) is not None:
                self.stopped = self._syntax.marks.spell(matched)
                text += matched if self._syntax.options.include_stop else ""
        if text:
            self._cursor.feed(text)
        self.stopped = self._parts.stopped or self.stopped
