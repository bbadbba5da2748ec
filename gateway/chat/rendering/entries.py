"""A history on its way to a template: markers escaped, and each result paired with its call."""

from __future__ import annotations

import json
import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Literal

from gateway.chat.messages import MalformedJson, Message, Text, ToolCall
from gateway.chat.rendering.digits import KeptDigits
from gateway.chat.rendering.markers import Markers

IdForm = Literal["any", "nine letters", "name and number"]
ArgumentForm = Literal["object", "object or text", "text"]
SYSTEM_ROLES = ("system", "developer")


@dataclass(slots=True, eq=False)
class Call:
    """A tool call, with its id and arguments in the form that the template needs."""

    id: str
    name: str
    arguments: dict[str, Any] | str


@dataclass(slots=True, eq=False)
class Entry:
    """One message. Code that adapts a history makes new entries, and changes none."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    name: str | None = None
    call_id: str | None = None
    answers: Call | None = None
    """For a result: its call, unless the history lacks that."""
    has_null_text: bool = False
    leaves_turn_open: bool = False
    """It is the first part of a reply that had to be split."""
    is_stored: bool = False
    """A conversation has its ids already, so nothing new may move into it or before it."""

    @property
    def kind(self) -> str:
        """Its role, but a reply is a `call` or an `answer`."""
        if self.role != "assistant":
            return self.role
        return "call" if self.calls else "answer"


class EntryMaker:
    """Converts the messages of one history, in order."""

    def __init__(self, markers: Markers, ids: IdForm, arguments: ArgumentForm) -> None:
        self.digits = KeptDigits()
        self._markers = markers
        self._id_form = ids
        self._argument_form = arguments
        self._count = 0
        self._by_id = defaultdict[str, deque[Call]](deque)
        self._waiting = defaultdict[tuple[bool, str | None], deque[Call]](deque)
        """The latest calls: all or only those without an id, of any name or of one."""
        self._latest: set[Call] = set()
        self._answered: set[Call] = set()
        self._last_role = ""

    def entry(self, message: Message) -> Entry:
        escape, role = self._markers.escape, message.role
        entry = Entry(role, escape(message.text, is_reply=role == "assistant"))
        if message.name is not None:
            entry.name = escape(message.name)
        if role == "assistant":
            entry.reasoning = escape(message.reasoning)
            entry.has_null_text = not any(isinstance(part, Text) for part in message.parts)
            if (calls := message.tool_calls) and self._last_role != role:
                self._waiting.clear()
                self._latest.clear()
            entry.calls = list(map(self._call, calls))
        elif role == "tool":
            sent_id = message.answered_call_id or ""
            entry.answers = call = self._call_answered(sent_id, entry.name)
            entry.call_id = call.id if call else self._id(sent_id, None)
        self._last_role = role
        return entry

    def _call(self, sent: ToolCall) -> Call:
        name = self._markers.escape(sent.name)
        call = Call(self._id(sent.id or "", name), name, self._arguments(sent))
        self._count += 1
        if sent.id:
            same_id = self._by_id[sent.id]
            if same_id and same_id[-1] not in self._latest:
                same_id.clear()  # Some clients number the calls of each reply anew.
            same_id.append(call)
        self._latest.add(call)
        for lacks_id in {False, not sent.id}:
            self._waiting[lacks_id, None].append(call)
            self._waiting[lacks_id, name].append(call)
        return call

    def _call_answered(self, sent_id: str, name: str | None) -> Call | None:
        """The call with that id. If either side has none, the name and then the order decide."""
        has_id = bool(sent_id)
        for calls in (
            self._by_id[sent_id],
            self._waiting[has_id, name],
            self._waiting[has_id, None],
        ):
            while calls:
                if (call := calls.popleft()) not in self._answered:
                    self._answered.add(call)
                    return call
        return None

    def _id(self, sent: str, name: str | None) -> str:
        escaped = self._markers.escape(sent) or f"call{self._count:05d}"
        if self._id_form == "nine letters" and not re.fullmatch("[a-zA-Z0-9]{9}", escaped):
            return sha256(sent.encode()).hexdigest()[:9]
        if self._id_form == "name and number" and name is not None:
            start, _, number = escaped.rpartition(":")
            if start != f"functions.{name}" or not number.isdecimal():
                return f"functions.{name}:{self._count}"
        return escaped

    def _arguments(self, call: ToolCall) -> dict[str, Any] | str:
        """What is no object stays as it was written, inside an object if the template needs one."""
        value, form = call.parsed_arguments(), self._argument_form
        if value is None or value == {}:
            return "{}" if form == "text" else {}
        sent = call.arguments
        if form == "text" or (form == "object or text" and not isinstance(value, dict)):
            text = sent if isinstance(sent, str) else json.dumps(sent, ensure_ascii=False)
            return self._markers.escape(text)
        if isinstance(value, MalformedJson):
            value = value.text
        elif isinstance(sent, str):
            value = self.digits.keep(sent, value)
        escaped = self._markers.escape_all(value)
        return escaped if isinstance(escaped, dict) else {"arguments": escaped}
