"""A reply's text, as it streams, split into reasoning, content and tool calls."""

from __future__ import annotations

import json
import secrets
import string
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec
from pydantic_core import from_json
from transformers.utils.chat_parsing import ResponseParser, parse_response

from gateway.chat.reply_format import REASONING_FIELDS, Delimiters, ReplyFormat


class Call(msgspec.Struct):
    id: str
    name: str
    arguments: str


class Parts(msgspec.Struct, gc=False):
    """What became certain."""

    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()


class Parser(Protocol):
    def feed(self, text: str) -> Parts: ...

    def finish(self, text: str, *, is_whole: bool) -> Parts:
        """Take the last text. The reply `is_whole` if the model ended it, and was not cut off."""


def make_call(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("Not a tool call")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    from_json(f"[{json.dumps(name)},{text}]".encode())  # What we would refuse in a history.
    # Mistral's template takes nine letters and digits, and no other id.
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
    return Call(call_id, name, text)


MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


class ForcedCallParser:
    """For a reply that a grammar made into JSON: one function's arguments, or a list of calls."""

    def __init__(self, name: str | None) -> None:
        self._name = name
        self._texts: list[str] = []

    def feed(self, text: str) -> Parts:
        self._texts.append(text)
        return Parts()

    def finish(self, text: str, *, is_whole: bool) -> Parts:
        text = "".join([*self._texts, text])
        try:
            value = json.loads(text)
            calls = [{"name": self._name, "arguments": value}] if self._name else value
            return Parts(calls=tuple(make_call(call["name"], call["arguments"]) for call in calls))
        except MALFORMED:
            return Parts(text)


class TemplateParser:
    """transformers' `ResponseParser`, shown only the text in which a delimiter could start.

    White space that touches a delimiter is dropped, and all other text is given exactly.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        delimiters: Delimiters,
        *,
        opened: str,
        tools: list[dict[str, Any]],
        max_calls: int | None,
        skipped: Sequence[str],
    ) -> None:
        self._format = reply_format
        self._is_inert = delimiters.is_inert
        self._parser = ResponseParser(delimiters.template, prefix="")
        self._tools = tools
        self._calls_left = max_calls
        self._skipped = skipped
        """Special tokens that are in the text only for the parser's sake."""
        self._field: str | None = None
        self._is_idle = False
        """True while the parser holds nothing back, so that inert text can go around it."""
        self._unfed: list[str] = []
        self._space = ""
        self._after_delimiter = False
        self._holds_space = delimiters.has_calls
        self._implicit = delimiters.template.implicit
        if opened:
            self._read(self._parser.feed(opened), Parts(), is_whole=True)

    def feed(self, text: str) -> Parts:
        parts = Parts()
        if not text:
            return parts
        is_inert = len(text) < 64 and self._is_inert(text)
        if is_inert and self._is_idle:
            if self._field == "tool_calls":
                self._unfed.append(text)
            else:
                self._add_text(text, parts)
            return parts
        text, self._unfed = "".join([*self._unfed, text]), []
        events = self._parser.feed(text)
        self._is_idle = is_inert and bool(events) and events[-1].get("text") == text
        self._read(events, parts, is_whole=True)
        return parts

    def finish(self, text: str, *, is_whole: bool) -> Parts:
        parts = Parts()
        self._read(self._parser.feed("".join([*self._unfed, text])), parts, is_whole=True)
        space = self._read(self._parser.finalize()[1], parts, is_whole=is_whole)
        parts.content += space
        return parts

    def _read(self, events: list[dict[str, Any]], parts: Parts, *, is_whole: bool) -> str:
        """Add the events to `parts`, and return the white space that content ends with."""
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_open":
                self._field = field
                if field == "tool_calls":
                    continue  # The space before it stays, in case it turns out to be content.
                if field != self._implicit:
                    self._space, self._after_delimiter = "", True
            elif kind == "region_chunk":
                if field != "tool_calls":
                    self._add_text(event["text"], parts)
            elif field == "tool_calls":
                self._add_calls("".join(event["value"]), is_whole or bool(event["value"][2]), parts)
            elif field != self._implicit:
                self._space, self._after_delimiter = "", True
        return self._space

    def _add_text(self, text: str, parts: Parts) -> None:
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
        if is_reasoning:
            parts.reasoning += text
        else:
            parts.content += text

    def _add_calls(self, raw: str, is_whole: bool, parts: Parts) -> None:
        calls = self._parse_calls(raw) if is_whole else []
        if not calls:
            self._add_text(raw, parts)
            return
        self._space, self._after_delimiter = "", True
        calls = calls[: self._calls_left]
        if self._calls_left is not None:
            self._calls_left -= len(calls)
        parts.calls += tuple(calls)

    def _parse_calls(self, raw: str) -> list[Call]:
        try:
            text = self._format.rewrite_call(raw)
            found = parse_response(text, self._format.template, prefix="", tools=self._tools)
            return _calls_in(found["tool_calls"])
        except MALFORMED:
            return []


def _calls_in(value: Any) -> list[Call]:
    if isinstance(value, list):
        return [call for item in value for call in _calls_in(item)]
    function = value.get("function", value)
    # With no arguments it is a call only if it has nothing else either, unlike {"name", "age"}.
    nothing: Any = {} if function.keys() <= {"name", "type", "id"} else None
    return [
        make_call(function["name"], function.get("arguments", function.get("parameters", nothing)))
    ]
