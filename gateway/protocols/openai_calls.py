"""The calls of a chat's reply, in the shape that its request asks for."""

from __future__ import annotations

from typing import Any

from gateway.chat.events import PartDelta, PartEvent, PartStart
from gateway.chat.messages import ToolCall
from gateway.protocols.custom_tools import InputReader, input_of

_Json = dict[str, Any]


class CallWriter:
    """Writes one choice's calls as `tool_calls`, or as the older `function_call`."""

    __slots__ = ("_count", "_custom_names", "_is_legacy", "_reader")

    def __init__(self, custom_names: frozenset[str], *, is_legacy: bool) -> None:
        self._custom_names = custom_names
        self._is_legacy = is_legacy
        self._count = 0
        """How many calls have started."""
        self._reader: InputReader | None = None
        """While the open call is to a custom tool."""

    def whole(self, calls: list[ToolCall]) -> _Json:
        """The fields that a collected message gains."""
        return self._fields(
            [
                _custom(call.id, call.name, input_of(call))
                if call.name in self._custom_names
                else _function(call.id, call.name, call.arguments)
                for call in calls
            ]
        )

    def delta(self, events: list[PartEvent]) -> _Json:
        """The fields that a chunk gains from these events, all of which are of calls."""
        calls: list[_Json] = []
        for event in events:
            if isinstance(event, PartStart):
                self._reader = InputReader() if event.name in self._custom_names else None
                shape = _custom if self._reader else _function
                calls.append({"index": self._count} | shape(event.call_id, event.name, ""))
                self._count += 1
            elif text := self._text_of(event):
                kind, key = ("custom", "input") if self._reader else ("function", "arguments")
                if not calls:
                    calls.append(self._more(kind, key, ""))
                calls[-1][kind][key] += text
        return self._fields(calls)

    def growth(self, text: str) -> _Json:
        """As `delta` for one piece of the open call. Nothing if its pieces must be read."""
        return {} if self._reader else self._fields([self._more("function", "arguments", text)])

    def _more(self, kind: str, key: str, text: str) -> _Json:
        """Of a call that started in an earlier chunk."""
        return {"index": self._count - 1, kind: {key: text}}

    def _text_of(self, event: PartEvent) -> str:
        if isinstance(event, PartDelta):
            return self._reader.feed(event.text) if self._reader else event.text
        return self._reader.finish() if self._reader else ""

    def _fields(self, calls: list[_Json]) -> _Json:
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self._is_legacy else {"tool_calls": calls}


def _function(call_id: str | None, name: str, arguments: object) -> _Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _custom(call_id: str | None, name: str, text: str) -> _Json:
    return {"id": call_id, "type": "custom", "custom": {"name": name, "input": text}}
