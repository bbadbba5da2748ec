"""What a request takes from stored responses, and its own input as it is stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from pydantic import TypeAdapter
from pydantic_core import from_json

from gateway.errors import ApiError, BadRequestError, quoted
from gateway.protocols.responses.ids import Place, item_id, place_of
from gateway.serving.keeping import DocumentName, History, Recalled
from gateway.serving.long_values import LongValues
from schemas import responses_items as wire
from schemas.responses_tools import AnyTool

_ITEM = TypeAdapter[wire.Item](wire.Item)
_TOOLS = TypeAdapter(list[AnyTool])
_split_list = msgspec.json.Decoder(list[msgspec.Raw]).decode
_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_INPUT_TEXT = {"type": "input_text"}
_OUTPUT_TEXT = {"type": "output_text", "annotations": [], "logprobs": []}
_WHY_MISSING = "It may have expired, been deleted, or been made with another key or store: false."


def documents_named_by(items: Sequence[wire.Item]) -> set[DocumentName]:
    """Raises for a repeated reference, as a short request could then stand for a huge one."""
    places: set[Place] = set()
    for item in items:
        if isinstance(item, wire.ItemReference):
            if (place := place_of(item.id)) is None:
                raise _no_item(item.id)
            if place in places:
                raise BadRequestError(f"Duplicate item found with id {quoted(item.id)}.", "input")
            places.add(place)
    return {(place.response_id, place.side) for place in places}


def without_references(items: Sequence[wire.Item], recalled: Recalled) -> list[wire.Item]:
    lists = {name: _split_list(document) for name, document in recalled.documents.items()}

    def resolved(reference: wire.ItemReference) -> wire.Item:
        place = place_of(reference.id)
        stored = lists.get((place.response_id, place.side), []) if place else []
        if place and place.position < len(stored):
            item = _ITEM.validate_python(from_json(bytes(stored[place.position])))
            if item.id == reference.id:
                return item
        raise _no_item(reference.id)

    return [resolved(item) if isinstance(item, wire.ItemReference) else item for item in items]


def history_of(previous_id: str | None, recalled: Recalled) -> History:
    if not previous_id:
        return History([], [])
    if recalled.history is None or not previous_id.startswith("resp_"):
        message = f"Previous response with id {quoted(previous_id)} not found. {_WHY_MISSING}"
        raise BadRequestError(message, "previous_response_id", "previous_response_not_found")
    return recalled.history


def carry_tools(tools: list[AnyTool]) -> bytes:
    """Tools that items declare are part of the history, so they hold for the rest of a chain."""
    return _TOOLS.dump_json(tools, exclude_none=True) if tools else b""


def carried_tools(history: History) -> list[AnyTool]:
    return [tool for data in history.carried for tool in _TOOLS.validate_python(from_json(data))]


def listed_input(
    response_id: str, items: Sequence[wire.Item], long_values: LongValues
) -> Iterator[dict[str, Any]]:
    """As `input_items` gives them: each with an id and a status, and its text in typed parts."""

    def parts(content: wire.Content, shape: dict[str, Any]) -> Any:
        texts = [content] if isinstance(content, str) else (part.text for part in content)
        length = 1 if isinstance(content, str) else len(content)
        return long_values.list((shape | {"text": text} for text in texts), length, 16)

    for position, item in enumerate(items):
        texts = {}
        if isinstance(item, wire.MessageItem):
            shape = _OUTPUT_TEXT if item.role == "assistant" else _INPUT_TEXT
            texts["content"] = parts(item.content, shape)
        elif isinstance(item, wire.ReasoningItem):
            texts["content"] = parts(item.content or [], {"type": "reasoning_text"})
            texts["summary"] = parts(item.summary or [], {"type": "summary_text"})
        elif isinstance(item, wire.CallOutputItem) and not isinstance(item.output, str):
            texts["output"] = parts(item.output, _INPUT_TEXT)
        prefix = _ID_PREFIXES.get(item.type, "item")
        yield {
            "status": "completed",
            **item.model_dump(exclude=set(texts), exclude_none=True),
            "id": item.id or item_id(prefix, Place(response_id, "input", position)),
            **texts,
        }


def _no_item(wanted_id: str) -> ApiError:
    message = f"Item with id {quoted(wanted_id)} not found. {_WHY_MISSING}"
    return ApiError(404, "item_not_found", message, "input")
