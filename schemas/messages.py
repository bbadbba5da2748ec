"""Chat messages, as OpenAI clients send them, and as agents bring them from other servers."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag, field_validator, model_validator

from schemas.base import LenientSchema, Schema, text_or_list
from schemas.tools import FunctionCall, ToolCall, Tools

MAX_MESSAGES = 2048  # Some templates take time that grows with the square of this.
MAX_DOCUMENTS = 1024

_TEXT_TYPES = ("text", "input_text", "output_text")
_THOUGHT_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text")
_THOUGHT_KEYS = ("thinking", "text", "reasoning", "content", "summary")


def _text_of_thought(value: Any) -> str:
    """Servers write a thought as a string, a block or a list of either. Encrypted ones are ""."""
    if isinstance(value, list):
        return "".join(map(_text_of_thought, value))
    if isinstance(value, dict):
        return _text_of_thought(next(filter(None, map(value.get, _THOUGHT_KEYS)), ""))
    return value if isinstance(value, str) else ""


_Thought = Annotated[str, BeforeValidator(_text_of_thought, json_schema_input_type=Any)]


class ContentPart(LenientSchema):
    """One piece of a message's text, or of its reasoning. Pieces are joined by a newline."""

    type: Literal["text", "thinking"] = "text"
    text: str

    @model_validator(mode="before")
    @classmethod
    def _in_one_shape(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"type": "text", "text": value}
        if not isinstance(value, dict) or (kind := value.get("type", "text")) == "text":
            return value
        if kind in _TEXT_TYPES:
            return {"type": "text", "text": value.get("text")}
        if kind == "refusal":
            return {"type": "text", "text": value.get("refusal")}
        if kind in _THOUGHT_TYPES:
            return {"type": "thinking", "text": _text_of_thought(value)}
        raise ValueError("Only text and thinking parts are supported, not images, audio or files")


class Message(LenientSchema):
    """One message of the chat so far. Unknown fields are ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        Annotated[str, Tag("<text>")]
        | Annotated[list[ContentPart], Field(fail_fast=True), Tag("<list>")],
        text_or_list("a string or a list of text parts"),
    ] = ""
    name: str | None = None
    refusal: str | None = None
    reasoning_content: _Thought = ""
    """Of this, the next four fields and the thinking parts, the first that has text counts."""
    reasoning: _Thought = ""
    thinking: _Thought = ""
    thinking_blocks: _Thought = ""
    reasoning_details: _Thought = ""
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None
    """The older form of one tool call. A `function` message answers it."""
    audio: None = None

    @property
    def has_empty_content(self) -> bool:
        """Some templates write "" in another way than they write null."""
        return self.content == "" and "content" in self.model_fields_set

    @field_validator("function_call", mode="before")
    @classmethod
    def _without_empty_call(cls, value: Any) -> Any:
        """Clients in languages without null send an empty call with every reply."""
        return None if isinstance(value, dict) and not any(value.values()) else value

    @field_validator("audio", mode="before")
    @classmethod
    def _unsupported(cls, _: Any) -> None:
        raise ValueError("Not supported; only text and tool_calls are")


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


Effort = Annotated[str, Field(pattern=r"^[a-z]{1,16}$")]


class TemplateFields(Schema):
    """What a chat template reads, beside the messages."""

    tools: Tools = Field(default_factory=list)
    documents: Annotated[list[dict[str, Any]], Field(max_length=MAX_DOCUMENTS, fail_fast=True)] = (
        Field(default_factory=list)
    )
    """Texts to answer from. They are refused if the template has no place for them."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    reasoning_effort: Effort | None = None
    """It becomes the nearest level that the model has, if any. "none" turns thinking off."""
    add_generation_prompt: bool | None = None
    """True unless `continue_final_message` is."""
    continue_final_message: bool = False
    """Leave the last message open, so that the model goes on with it."""
