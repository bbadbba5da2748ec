"""Reads a reply that the grammar of `gateway.chat.forced_calls` has made into JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence

from gateway.chat.events import EventWriter, PartEvent
from gateway.chat.parsing.base import MALFORMED, WholeCall


class ForcedCallParser:
    """The reply is the arguments of the function `name`, or with no name a list of calls."""

    def __init__(self, name: str | None) -> None:
        self.has_called = False
        self._name = name
        self._texts: list[str] = []

    def feed(self, token_ids: Sequence[int], text: str) -> list[PartEvent]:
        self._texts.append(text)
        return []

    def finish(self, token_ids: Sequence[int], text: str, *, is_whole: bool) -> list[PartEvent]:
        text = "".join([*self._texts, text])
        events = EventWriter()
        try:
            value = json.loads(text)
            found = [{"name": self._name, "arguments": value}] if self._name else value
            calls = [WholeCall.of(call["name"], call["arguments"]) for call in found]
        except MALFORMED:
            calls = []
            if text:
                events.add("text", text)
                events.end()
        for call in calls:
            call.write_to(events)
            self.has_called = True
        return events.take()
