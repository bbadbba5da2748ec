"""Chat messages and tools, as OpenAI clients send them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    Tag,
    field_validator,
    model_validator,
)

from schemas.common import Schema, shape_of, text_or_list

MAX_MESSAGES = 2048  # Some templates take time that grows with the square of this.
MAX_TOOLS = 1024


class LenientSchema(Schema):
    """Ignores unknown fields, as clients add their own to the replies that they send back."""

    model_config = ConfigDict(extra="ignore")


class TextPart(LenientSchema):
    """One piece of a message's content. The pieces are joined by a newline."""

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("type") == "refusal":
            return {"type": "text", "text": value.get("refusal")}
        if isinstance(value, dict) and value.get("type", "text") != "text":
            raise ValueError("Only text parts are supported, not images, audio or files")
        return value


class FunctionCall(LenientSchema):
    """The function that an earlier reply called, with its arguments as JSON text or an object."""

    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(LenientSchema):
    """A tool call in an earlier reply. A `tool` message answers it by its `id`."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(LenientSchema):
    """One message of the chat so far. Unknown fields are ignored."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        Annotated[str, Tag("<text>")]
        | Annotated[list[TextPart], Field(fail_fast=True), Tag("<list>")],
        text_or_list("a string or a list of text parts"),
    ] = ""
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = Field(default_factory=list)
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None

    @field_validator("audio", "function_call", mode="before")
    @classmethod
    def _unsupported(cls, _: Any) -> None:
        raise ValueError("Not supported; only text and tool_calls are")


class Function(LenientSchema):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(LenientSchema):
    """A tool that is offered to the model. Functions are the only kind."""

    type: Literal["function"]
    function: Function
    _sent: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(cls, value: Any, handler: ModelWrapValidatorHandler[Tool]) -> Tool:
        tool = handler(value)
        function = {key: item for key, item in value["function"].items() if item is not None}
        tool._sent = value | {"function": function}
        return tool

    def as_sent(self) -> dict[str, Any]:
        """With its keys in the client's order, which shows in the prompt."""
        return self._sent


class FunctionName(Schema):
    """The name of one of the request's `tools`."""

    name: str


class NamedToolChoice(Schema):
    """Makes the model call this one function."""

    type: Literal["function"]
    function: FunctionName


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<text>")]
    | Annotated[NamedToolChoice, Tag("<object>")],
    Discriminator(
        shape_of,
        custom_error_type="shape",
        custom_error_message='Input should be "none", "auto", "required" or a named function',
    ),
]
Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class TemplateFields(Schema):
    """What a chat template reads, beside the messages."""

    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = Field(
        default_factory=list
    )
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as `enable_thinking`."""
    add_generation_prompt: bool | None = None
    """True unless `continue_final_message` is."""
    continue_final_message: bool = False
    """Leave the last message open, so that the model goes on with it."""
