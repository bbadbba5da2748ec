"""Splits a reply's text at the delimiters of a response template, as it streams."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from gateway.chat.events import EventWriter, PartEvent
from gateway.chat.parsing.base import WholeCall

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Delimiters:
    """A response template, recast so that parsing can never raise.

    Each tool call closes as its raw text, delimiters included. It is parsed apart, so that a
    malformed one can still be given as content.
    """

    def __init__(self, template: dict[str, Any], *, with_calls: bool) -> None:
        compiled = load_response_template(template).fields
        fields: dict[str, Any] = {}
        for name, field in template["fields"].items():
            if name != "tool_calls":
                kept = ("open", "open_pattern", "close", "close_pattern")
                fields[name] = {key: field[key] for key in kept if key in field}
            elif with_calls:
                opens, closes = compiled[name].open_re, compiled[name].close_re
                fields[name] = {
                    "open_pattern": f"(?P<_open>{opens.pattern})(?P<_close>)",
                    **({"close_pattern": f"(?P<_close>{closes.pattern})"} if closes else {}),
                    "content_args": {"strip": False},
                    "transform": ["{_open}", "{content}", "{_close}"],
                }
        self.template = load_response_template(template | {"fields": fields})
        self.has_calls = "tool_calls" in fields
        self._patterns = [
            pattern
            for field in self.template.fields.values()
            for pattern in (field.open_re, field.close_re)
            if pattern is not None
        ]
        self.is_plain_text = lru_cache(1 << 16)(self._is_plain_text)

    def _is_plain_text(self, text: str) -> bool:
        """Whether no delimiter can start in `text`."""
        matches = (pattern.search(text, partial=True) for pattern in self._patterns)
        return all(match is None or match.start() == len(text) for match in matches)


class DelimitedParser:
    """transformers' `ResponseParser`, shown only the text in which a delimiter could start.

    White space that touches a delimiter is dropped, and all other text is given exactly. A call is
    given whole once it has closed. One that is cut or malformed is given as text.
    """

    def __init__(
        self,
        delimiters: Delimiters,
        read_calls: Callable[[str], list[WholeCall]],
        *,
        opened: str,
        max_calls: int | None,
        skipped: Sequence[str],
    ) -> None:
        """`opened` is the delimiter with which the prompt leaves the reply inside a region."""
        self.has_called = False
        self._is_plain_text = delimiters.is_plain_text
        self._parser = ResponseParser(delimiters.template, prefix="")
        self._read_calls = read_calls
        self._calls_left = max_calls
        self._skipped = skipped
        """Special tokens that are in the text only for the parser's sake."""
        self._events = EventWriter()
        self._field: str | None = None
        self._is_idle = False
        """True while the parser holds nothing back, so that plain text can go around it."""
        self._unfed: list[str] = []
        self._space = ""
        """White space that is held back, in case a delimiter follows it."""
        self._after_delimiter = False
        self._holds_space = delimiters.has_calls
        self._implicit = delimiters.template.implicit
        if opened:
            self._read(self._parser.feed(opened), is_whole=True)
            self._events = EventWriter()

    def feed(self, token_ids: Sequence[int], text: str) -> list[PartEvent]:
        if not text:
            return []
        is_plain = len(text) < 64 and self._is_plain_text(text)
        if not (is_plain and self._is_idle):
            text, self._unfed = "".join([*self._unfed, text]), []
            found = self._parser.feed(text)
            self._is_idle = is_plain and bool(found) and found[-1].get("text") == text
            self._read(found, is_whole=True)
        elif self._field == "tool_calls":
            self._unfed.append(text)
        else:
            self._add_text(text)
        return self._events.take()

    def finish(self, token_ids: Sequence[int], text: str, *, is_whole: bool) -> list[PartEvent]:
        self._read(self._parser.feed("".join([*self._unfed, text])), is_whole=True)
        self._read(self._parser.finalize()[1], is_whole=is_whole)
        if self._space:
            self._events.add("text", self._space)
        self._events.end()
        return self._events.take()

    def _read(self, found: list[dict[str, Any]], *, is_whole: bool) -> None:
        """Take the events of transformers' parser."""
        for event in found:
            kind, field = event["type"], event["field"]
            if kind == "region_open":
                self._field = field
                if field == "tool_calls":
                    continue  # The space before it stays, in case it turns out to be content.
                if field != self._implicit:
                    self._space, self._after_delimiter = "", True
            elif kind == "region_chunk":
                if field != "tool_calls":
                    self._add_text(event["text"])
            elif field == "tool_calls":
                self._add_calls("".join(event["value"]), is_whole or bool(event["value"][2]))
            elif field != self._implicit:
                self._space, self._after_delimiter = "", True

    def _add_text(self, text: str) -> None:
        for token in self._skipped:
            text = text.replace(token, "")
        if self._after_delimiter:
            text = text.lstrip()
            self._after_delimiter = not text
        is_reasoning = self._field in REASONING_FIELDS
        if is_reasoning or self._holds_space:
            if not (body := text.rstrip()):
                self._space += text
                return
            text, self._space = self._space + body, text[len(body) :]
        if text:
            self._events.add("reasoning" if is_reasoning else "text", text)

    def _add_calls(self, raw: str, is_whole: bool) -> None:
        calls = self._read_calls(raw) if is_whole else []
        if not calls:
            self._add_text(raw)
            return
        self._space, self._after_delimiter = "", True
        calls = calls[: self._calls_left]
        if self._calls_left is not None:
            self._calls_left -= len(calls)
        for call in calls:
            call.write_to(self._events)
            self.has_called = True
