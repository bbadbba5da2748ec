"""The items of a response's `output`: one for each part of the reply, with its events' fields."""

from __future__ import annotations

from array import array
from io import StringIO
from typing import Any

from gateway.chat.messages import ToolCall
from gateway.protocols.custom_tools import InputReader
from gateway.protocols.encoded_reasoning import encode_reasoning
from gateway.protocols.responses.built_in import item_fields
from gateway.protocols.responses.ids import Place, item_id
from gateway.protocols.responses.logprobs import TokenScores
from gateway.protocols.responses.tools import ClientName
from gateway.serving.long_values import LongValues

Json = dict[str, Any]
Event = tuple[str, Json]
"""An event's type without `response.`, and its fields."""


class OutputItem:
    """An item as it grows. Its values may hold marks, so each must be sent exactly once."""

    def __init__(self, prefix: str, place: Place, long_values: LongValues) -> None:
        self.id = item_id(prefix, place)
        self.position = place.position
        self.status = "in_progress"
        self.text = StringIO()
        self._long_values = long_values
        self._address: Json = {"item_id": self.id, "output_index": place.position}

    def opening(self) -> list[Event]:
        return [("output_item.added", {"output_index": self.position, "item": self._json(False)})]

    def delta(self, text: Any) -> Event:
        raise NotImplementedError

    def closing(self) -> list[Event]:
        return [("output_item.done", {"output_index": self.position, "item": self.json()})]

    def json(self) -> Json:
        return self._json(True)

    def _json(self, has_parts: bool) -> Json:
        return {"id": self.id, "status": self.status}

    def _whole_text(self) -> Any:
        return self._long_values.joined(self.text.getvalue(), "")


class _ItemWithPart(OutputItem):
    """Its text is in a part, which has events of its own."""

    PART_EVENT = "content_part"
    PART_INDEX = "content_index"
    PART_TYPE: str
    TEXT_EVENT: str

    def __init__(self, prefix: str, place: Place, long_values: LongValues) -> None:
        super().__init__(prefix, place, long_values)
        self._address[self.PART_INDEX] = 0

    def opening(self) -> list[Event]:
        added = self._address | {"part": self._part()}
        return [*super().opening(), (f"{self.PART_EVENT}.added", added)]

    def delta(self, text: Any) -> Event:
        return f"{self.TEXT_EVENT}.delta", self._address | {"delta": text}

    def closing(self) -> list[Event]:
        return [
            (f"{self.TEXT_EVENT}.done", self._address | self._said()),
            (f"{self.PART_EVENT}.done", self._address | {"part": self._part()}),
            *super().closing(),
        ]

    def _said(self) -> Json:
        return {"text": self._whole_text()}

    def _part(self) -> Json:
        return {"type": self.PART_TYPE} | self._said()


class MessageItem(_ItemWithPart):
    """What the model says."""

    PART_TYPE = TEXT_EVENT = "output_text"

    def __init__(self, place: Place, long_values: LongValues, scores: TokenScores | None) -> None:
        super().__init__("msg", place, long_values)
        self.token_positions = array("I")
        self._scores = scores
        self._tokens_sent = 0

    def delta(self, text: Any) -> Event:
        name, fields = super().delta(text)
        fields["logprobs"] = self._logprobs(self._tokens_sent)
        self._tokens_sent = len(self.token_positions)
        return name, fields

    def _said(self) -> Json:
        return super()._said() | {"logprobs": self._logprobs(0)}

    def _part(self) -> Json:
        return super()._part() | {"annotations": []}

    def _json(self, has_parts: bool) -> Json:
        content = [self._part()] if has_parts else []
        return {
            "type": "message",
            **super()._json(has_parts),
            "role": "assistant",
            "content": content,
        }

    def _logprobs(self, start: int) -> Any:
        if self._scores is None:
            return []
        return self._scores.entries(self.token_positions[start:], self._long_values)


class ReasoningItem(_ItemWithPart):
    """What the model thinks."""

    PART_TYPE = TEXT_EVENT = "reasoning_text"
    PART_FIELD = "content"

    def __init__(self, place: Place, long_values: LongValues) -> None:
        super().__init__("rs", place, long_values)

    def _json(self, has_parts: bool) -> Json:
        item = {"type": "reasoning", **super()._json(has_parts), "summary": [], "content": []}
        if has_parts:
            item[self.PART_FIELD] = [self._part()]
            encoded = encode_reasoning(self.text.getvalue())
            item["encrypted_content"] = self._long_values.joined(encoded, "")
        return item


class SummaryItem(ReasoningItem):
    """All that the model thinks, for a client that shows only summaries."""

    PART_EVENT = "reasoning_summary_part"
    PART_INDEX = "summary_index"
    PART_TYPE = "summary_text"
    TEXT_EVENT = "reasoning_summary_text"
    PART_FIELD = "summary"


class FunctionCallItem(OutputItem):
    """A call whose text is its JSON arguments."""

    ID_PREFIX = "fc"
    TYPE = "function_call"
    TEXT_FIELD = "arguments"

    def __init__(
        self, place: Place, long_values: LongValues, call_id: str, tool: ClientName
    ) -> None:
        super().__init__(self.ID_PREFIX, place, long_values)
        self._call = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace

    def delta(self, text: Any) -> Event:
        return f"{self.TYPE}_{self.TEXT_FIELD}.delta", self._address | {"delta": text}

    def closing(self) -> list[Event]:
        done = self._address | {self.TEXT_FIELD: self._whole_text()}
        return [(f"{self.TYPE}_{self.TEXT_FIELD}.done", done), *super().closing()]

    def _json(self, has_parts: bool) -> Json:
        text = {self.TEXT_FIELD: self._whole_text()}
        return {"type": self.TYPE} | super()._json(has_parts) | self._call | text


class CustomCallItem(FunctionCallItem):
    """A call whose text is the one string that `reader` finds in its arguments."""

    ID_PREFIX = "ctc"
    TYPE = "custom_tool_call"
    TEXT_FIELD = "input"

    def __init__(
        self, place: Place, long_values: LongValues, call_id: str, tool: ClientName
    ) -> None:
        super().__init__(place, long_values, call_id, tool)
        self.reader = InputReader()


class BuiltInCallItem(FunctionCallItem):
    """A call whose arguments are an object in its item, so it is sent only once it has ended.

    If its client could not run it, it is a function's call, as far as it was written.
    """

    _fields: Json | None = None

    def settle(self, *, is_whole: bool) -> bool:
        """Whether its client can run it."""
        if is_whole:
            call = ToolCall(self._call["call_id"], self._call["name"], self.text.getvalue())
            self._fields = item_fields(call)
        return self._fields is not None

    def closing(self) -> list[Event]:
        return OutputItem.closing(self) if self._fields else super().closing()

    def _json(self, has_parts: bool) -> Json:
        if self._fields:
            return OutputItem._json(self, has_parts) | self._fields
        return super()._json(has_parts) | ({} if has_parts else {"arguments": ""})
