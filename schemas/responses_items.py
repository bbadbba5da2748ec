"""The items of a request's `input` at `/v1/responses`: the chat so far, one part at a time."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, Tag, model_validator

from schemas.base import LenientSchema, OpenSchema, Schema, text_or_list
from schemas.responses_tools import AnyTools, Name, by_type
from schemas.tools import Arguments

MAX_ITEMS = 8192

_TEXT_TYPES = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
_NO_IMAGES = (
    "The image data you provided does not represent a valid image here, as images are not supported"
)
"""Codex looks for the start of this. It then takes the image out of a tool's output."""
_REFUSED_ITEMS = {
    "compaction": "Only OpenAI can read a compaction. Send the items that it stands for",
    "compaction_trigger": "tokenwire does not compact a history",
    "configuration_update": "A configuration_update is not supported. Set the request's own fields",
}


class TextPart(LenientSchema):
    """One piece of an item's text."""

    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"text": value}
        if not isinstance(value, dict) or (kind := value.get("type") or "text") in _TEXT_TYPES:
            return value
        if kind == "refusal":
            return {"text": value.get("refusal")}
        if kind == "input_image":
            raise ValueError(_NO_IMAGES)
        raise ValueError("Only text is supported, not images, audio or files")


_Parts = Annotated[list[TextPart], Field(fail_fast=True)]
Content = Annotated[
    Annotated[str, Tag("<text>")] | Annotated[_Parts, Tag("<list>")],
    text_or_list("a string or a list of text parts"),
]


class _Item(OpenSchema):
    id: str | None = None
    status: str | None = None


class MessageItem(_Item):
    """What someone said. Its parts are joined by a newline."""

    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = ""
    phase: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> MessageItem:
        """Or a misspelt field would ask the model nothing. Clients send replies back with none."""
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"A {self.role} message needs content")
        return self


class AgentPart(LenientSchema):
    """A piece of an agent's message. Codex has what the sender wrote in `encrypted_content`."""

    type: Literal["input_text", "encrypted_content"] = "input_text"
    text: str = ""
    encrypted_content: str = ""


class AgentMessageItem(_Item):
    """What one of Codex's agents tells another, such as its task. It is a user's message."""

    type: Literal["agent_message"]
    author: str | None = None
    recipient: str | None = None
    content: Annotated[
        Annotated[str, Tag("<text>")]
        | Annotated[list[AgentPart], Field(fail_fast=True), Tag("<list>")],
        text_or_list("a string or a list of parts"),
    ]


class ReasoningItem(_Item):
    """What the model thought. Of the last three fields, the first that can be read counts."""

    type: Literal["reasoning"]
    encrypted_content: str | None = None
    content: Content = ""
    summary: Content = ""


class FunctionCallItem(_Item):
    """A call to a function in an earlier reply."""

    type: Literal["function_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Arguments = "{}"


class CustomCallItem(_Item):
    """A call to a custom tool in an earlier reply."""

    type: Literal["custom_tool_call"]
    call_id: str | None = None
    name: str
    namespace: str | None = None
    input: str = ""


class CallOutputItem(_Item):
    """What a tool answered to the call with this `call_id`."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content = ""


class AdditionalToolsItem(_Item):
    """More tools, which count as if they were in the request's `tools`."""

    type: Literal["additional_tools", "tool_search_output"]
    role: str | None = None
    call_id: str | None = None
    execution: str | None = None
    tools: AnyTools


class ItemReference(OpenSchema):
    """Stands for an item of a stored response."""

    type: Literal["item_reference"]
    id: str


class HostedItem(Schema):
    """Any other item, such as the call to a tool that OpenAI defines, or its output."""

    model_config = ConfigDict(extra="allow")

    type: Name
    id: str | None = None
    call_id: str | None = None

    @model_validator(mode="after")
    def _can_be_honoured(self) -> HostedItem:
        if reason := _REFUSED_ITEMS.get(self.type):
            raise ValueError(reason)
        return self


def _with_type(value: Any) -> Any:
    """An item that is only an id is a reference. Any other with no type is a message."""
    is_untyped = isinstance(value, dict) and not value.get("type")
    if is_untyped and value.keys() - {"type"} == {"id"}:
        return value | {"type": "item_reference"}
    return value


_KNOWN = (
    *("message", "reasoning", "item_reference", "additional_tools", "tool_search_output"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    "agent_message",
)
Item = Annotated[
    Annotated[MessageItem, Tag("<message>")]
    | Annotated[AgentMessageItem, Tag("<agent_message>")]
    | Annotated[ReasoningItem, Tag("<reasoning>")]
    | Annotated[FunctionCallItem, Tag("<function_call>")]
    | Annotated[CustomCallItem, Tag("<custom_tool_call>")]
    | Annotated[CallOutputItem, Tag("<function_call_output>")]
    | Annotated[CallOutputItem, Tag("<custom_tool_call_output>")]
    | Annotated[AdditionalToolsItem, Tag("<additional_tools>")]
    | Annotated[AdditionalToolsItem, Tag("<tool_search_output>")]
    | Annotated[ItemReference, Tag("<item_reference>")]
    | Annotated[HostedItem, Tag("<other>")],
    by_type(_KNOWN, "message", "an item, which is an object"),
    BeforeValidator(_with_type),
]
_Items = Annotated[list[Item], Field(fail_fast=True)]


def _as_items(value: Any) -> Any:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    if not isinstance(value, list):
        raise ValueError("Input should be a string or a list of items")
    return value[: MAX_ITEMS + 1]  # One too many is enough for the decoder to refuse them.


Input = Annotated[_Items, BeforeValidator(_as_items, json_schema_input_type=str | _Items)]
