"""How a template wants each message: its keys, its types, and what it cannot hold at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gateway.chat.rendering.entries import ArgumentForm, Call, Entry, IdForm
from gateway.chat.rendering.template import Json


@dataclass(frozen=True, slots=True)
class MessageShape:
    """The defaults are what most templates take. `probing.py` finds the exceptions."""

    roles_with_parts: frozenset[str] = frozenset()
    """Their content must be a list of parts."""
    blank_answer: str = ""
    """What stands for an answer without text, which some templates refuse."""
    reasoning_key: str | None = "reasoning_content"
    """None if reasoning is a part of the content."""
    needs_reasoning: bool = False
    """Every reply must have that key."""
    writes_calls: bool = True
    writes_results: bool = True
    ids: IdForm = "any"
    arguments: ArgumentForm = "object"
    empty_beside_calls: str | None = ""
    null_beside_calls: str | None = ""
    """The content of a call whose client sent none."""
    results_need_name: bool = False
    one_call_each: bool = False
    results_follow_own_call: bool = False
    """The template says that each result is that of the last call before it."""
    text_beside_calls: bool = True
    text_beside_old_calls: bool = True
    """Also once the model has answered after them."""
    text_beside_reasoned_calls: bool = True
    text_ends_turn: bool = False
    """The template puts a call's text after its results, ends the turn and opens no new one."""

    def write(self, entries: Sequence[Entry], *, last_is_open: bool = False) -> list[Json]:
        """Messages in transformers' shape."""
        return [self._message(entry, last_is_open and entry is entries[-1]) for entry in entries]

    def split(self, entries: list[Entry]) -> Iterator[Entry]:
        """The same history, with no reply that holds more than the template can write at once."""
        last_answer = max((i for i, e in enumerate(entries) if e.kind == "answer"), default=-1)
        for number, entry in enumerate(entries):
            if entry.calls and entry.text.strip():
                is_old = number < last_answer
                if not (self.text_beside_old_calls if is_old else self.text_beside_calls):
                    yield replace(entry, calls=[], leaves_turn_open=True)
                    entry = replace(entry, text="", reasoning="")
                elif entry.reasoning and not self.text_beside_reasoned_calls:
                    entry = _text_as_thought(entry)
            if self.one_call_each and len(entry.calls) > 1:
                yield replace(entry, calls=entry.calls[:1])
                for call in entry.calls[1:]:
                    yield replace(entry, text="", reasoning="", calls=[call])
            else:
                yield entry

    def with_open_turn(self, entries: list[Entry]) -> list[Entry]:
        """The same history, such that the model can go on from the results at its end."""
        if not (self.text_ends_turn and entries and entries[-1].role == "tool"):
            return entries
        last = next((entry for entry in reversed(entries) if entry.role != "tool"), None)
        return [_text_as_thought(e) if e is last and e.calls and e.text else e for e in entries]

    def _message(self, entry: Entry, is_open: bool) -> Json:
        message: Json = {"role": entry.role, "content": self._content(entry, is_open)}
        if entry.name is not None:
            message["name"] = entry.name
        elif self.results_need_name and entry.role == "tool":
            message["name"] = entry.answers.name if entry.answers else "unknown"
        if entry.call_id is not None:
            message["tool_call_id"] = entry.call_id
        is_needed = self.needs_reasoning and entry.role == "assistant"
        if self.reasoning_key and (entry.reasoning or is_needed):
            message[self.reasoning_key] = entry.reasoning
        if entry.calls:
            message["tool_calls"] = list(map(_call, entry.calls))
        if entry.leaves_turn_open:
            message["end_turn"] = False
        return message

    def _content(self, entry: Entry, is_open: bool) -> Any:
        text: str | None = entry.text
        if entry.reasoning and self.reasoning_key is None:
            thought = {"type": "thinking", "thinking": entry.reasoning}
            return [thought, {"type": "text", "text": text}]
        if entry.role == "assistant" and not text and not is_open:
            if entry.calls:
                text = self.null_beside_calls if entry.has_null_text else self.empty_beside_calls
            else:
                text = self.blank_answer
        if entry.role in self.roles_with_parts and text is not None:
            return [{"type": "text", "text": text}]
        return text


def _text_as_thought(entry: Entry) -> Entry:
    texts = [text for text in (entry.reasoning, entry.text) if text.strip()]
    return replace(entry, text="", reasoning="\n\n".join(texts))


def _call(call: Call) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
