"""Splits a reply at the delimiters of a response template, with transformers' parser."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import load_response_template

from gateway.chat.parsing.cursor import Cursor, Reading
from gateway.chat.parsing.marks import END, Marks
from gateway.chat.parsing.parts import Parts
from gateway.chat.parsing.patterns import Choices, literal

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SPLITTER = "\udfff"
"""Put inside a marker that ordinary tokens have spelled, so that it matches no delimiter."""

ReadCalls = Callable[[str, str], list[tuple[str, str]]]
"""The name and JSON arguments of each call in a region, given apart from its closing half."""


class Regions:
    """A response template, recast so that parsing can never raise.

    Each tool call closes as its raw text, delimiters included. It is parsed apart, so that a
    malformed one can still be given as content.
    """

    def __init__(self, template: dict[str, Any], marks: Marks, *, with_calls: bool) -> None:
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
        self.marks = marks
        self.spelled_markers = Choices(spelled=map(literal, marks.tokens))
        patterns = [
            pattern
            for field in self.template.fields.values()
            for pattern in (field.open_re, field.close_re)
            if pattern is not None
        ]
        # Not a method, whose cycle would keep the tokenizer of a model that has gone.
        self.is_plain_text = lru_cache(1 << 16)(partial(_is_plain_text, patterns))


def _is_plain_text(patterns: list[Any], text: str) -> bool:
    """Whether no delimiter can start in `text`."""
    matches = (pattern.search(text, partial=True) for pattern in patterns)
    return all(match is None or match.start() == len(text) for match in matches)


class TemplateReader:
    """transformers' `ResponseParser`, shown only the text in which a delimiter could start.

    A call is given whole once it has closed. One that is cut or malformed is given as text.
    """

    def __init__(self, regions: Regions, read_calls: ReadCalls, opened: str, parts: Parts) -> None:
        """`opened` is the delimiter with which the prompt leaves the reply inside a region."""
        self._regions = regions
        self._parser = ResponseParser(regions.template, prefix="")
        self._read_calls = read_calls
        self._parts = parts
        self._field: str | None = None
        self._is_idle = False
        """True while the parser holds nothing back, so that plain text can go around it."""
        self._unfed: list[str] = []
        if opened:
            self._take(self._parser.feed(opened), is_whole=True)

    def read(self, cursor: Cursor) -> Reading[None]:
        while found := (yield from cursor.read_until(self._regions.spelled_markers, self._feed)):
            self._feed(found.text[0] + SPLITTER + found.text[1:])
        self._take(self._parser.feed("".join(self._unfed)), is_whole=True)
        self._take(self._parser.finalize()[1], is_whole=(yield from cursor.peek()) == END)

    def _feed(self, marked: str) -> None:
        text = self._regions.marks.spell(marked)
        is_plain = len(text) < 64 and self._regions.is_plain_text(text)
        if not (is_plain and self._is_idle):
            text, self._unfed = "".join([*self._unfed, text]), []
            found = self._parser.feed(text)
            self._is_idle = is_plain and bool(found) and found[-1].get("text") == text
            self._take(found, is_whole=True)
        elif self._field == "tool_calls":
            self._unfed.append(text)
        else:
            self._add_text(text)

    def _take(self, found: list[dict[str, Any]], *, is_whole: bool) -> None:
        """Take the events of transformers' parser."""
        for event in found:
            kind, field = event["type"], event["field"]
            if kind == "region_chunk":
                if field != "tool_calls":
                    self._add_text(event["text"])
                continue
            self._field = field if kind == "region_open" else None
            self._parts.is_thinking = self._field in REASONING_FIELDS
            self._parts.is_in_call = self._field == "tool_calls"
            if field == "tool_calls":
                if kind == "region_close":
                    opening, content, close = event["value"]
                    self._add_calls(opening + content, close, is_whole=is_whole or bool(close))
            elif field != self._regions.template.implicit:
                self._parts.delimiter()

    def _add_text(self, text: str) -> None:
        marked = self._regions.marks.mark(text).replace(SPLITTER, "")
        (self._parts.reasoning if self._parts.is_thinking else self._parts.text)(marked)

    def _add_calls(self, raw: str, close: str, *, is_whole: bool) -> None:
        calls = self._read_calls(raw, close) if is_whole else []
        if not calls:
            self._add_text(raw + close)
        for name, arguments in calls:
            self._parts.start_call(name)
            self._parts.arguments(arguments)
            self._parts.end_call()
