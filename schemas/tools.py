"""The tools that OpenAI clients offer, how they choose among them, and calls in a history."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    Tag,
    model_validator,
)
from pydantic_core import to_json

from schemas.base import LenientSchema, Schema, shape_of

MAX_TOOLS = 1024

_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Several = Field(max_length=MAX_TOOLS, fail_fast=True)


def _kind_of(value: Any) -> str:
    """An object's `type`, in brackets as `shape_of` names a shape."""
    if not isinstance(value, dict):
        return shape_of(value)
    return f"<{value.get('type') or 'function'}>"


def _by_kind(expected: str) -> Discriminator:
    return Discriminator(
        _kind_of, custom_error_type="shape", custom_error_message=f"Input should be {expected}"
    )


class Function(LenientSchema):
    """A function that the model may call. `parameters` is the JSON schema of its arguments."""

    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(LenientSchema):
    """A tool whose input is a JSON object."""

    type: Literal["function"]
    function: Function
    _sent: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _remember(
        cls, value: Any, handler: ModelWrapValidatorHandler[FunctionTool]
    ) -> FunctionTool:
        tool = handler(value)
        function = {key: item for key, item in value["function"].items() if item is not None}
        tool._sent = value | {"function": function}
        return tool

    def as_sent(self) -> dict[str, Any]:
        """With its keys in the client's order, which shows in the prompt."""
        return self._sent


class InputGrammar(Schema):
    """The grammar of a custom tool's input. The model is shown it, but is not held to it."""

    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Schema):
    """Whether a custom tool takes any text, or text in a grammar."""

    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _grammar_goes_with_its_type(self) -> InputFormat:
        if (self.type == "grammar") != (self.grammar is not None):
            raise ValueError('grammar must be given if, and only if, type is "grammar"')
        return self


class Custom(LenientSchema):
    """What a custom tool is called, what it does and what text it takes."""

    name: _Name
    description: str | None = None
    format: InputFormat | None = None


class CustomTool(LenientSchema):
    """A tool whose input is one text."""

    type: Literal["custom"]
    custom: Custom


Tool = Annotated[
    Annotated[FunctionTool, Tag("<function>")] | Annotated[CustomTool, Tag("<custom>")],
    _by_kind('a tool whose type is "function" or "custom"'),
]
Tools = Annotated[list[Tool], _Several]


def _as_tool(function: Any) -> dict[str, Any]:
    Function.model_validate(function)  # So that an error names a place that the request has.
    return {"type": "function", "function": function}


Functions = Annotated[
    list[Annotated[FunctionTool, BeforeValidator(_as_tool, json_schema_input_type=Function)]],
    _Several,
]


class ToolName(LenientSchema):
    """The name of one of the request's tools."""

    name: _Name


class NamedFunction(Schema):
    """Names one function."""

    type: Literal["function"]
    function: ToolName

    @property
    def name(self) -> str:
        return self.function.name


class NamedCustomTool(Schema):
    """Names one custom tool."""

    type: Literal["custom"]
    custom: ToolName

    @property
    def name(self) -> str:
        return self.custom.name


_Named = Annotated[
    Annotated[NamedFunction, Tag("<function>")] | Annotated[NamedCustomTool, Tag("<custom>")],
    _by_kind("a named function or a named custom tool"),
]


class AllowedTools(Schema):
    """The tools that the model may call, or of which it must call one."""

    mode: Literal["auto", "required"]
    tools: Annotated[list[_Named], _Several]


class AllowedToolsChoice(Schema):
    """Narrows the choice, and leaves the prompt and so its cached prefix as they are."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<text>")]
    | Annotated[NamedFunction, Tag("<function>")]
    | Annotated[NamedCustomTool, Tag("<custom>")]
    | Annotated[AllowedToolsChoice, Tag("<allowed_tools>")],
    _by_kind('"none", "auto", "required", a named tool or allowed_tools'),
]
FunctionChoice = Annotated[
    Annotated[Literal["none", "auto"], Tag("<text>")] | Annotated[ToolName, Tag("<object>")],
    Discriminator(
        shape_of,
        custom_error_type="shape",
        custom_error_message='Input should be "none", "auto" or an object with a name',
    ),
]


Arguments = Annotated[
    str | dict[str, Any],
    BeforeValidator(lambda v: v if isinstance(v, str | dict) else to_json(v).decode()),
]


class FunctionCall(LenientSchema):
    """The function that an earlier reply called. Arguments that are no object count as text."""

    name: str
    arguments: Arguments = "{}"


class FunctionToolCall(LenientSchema):
    """A call to a function in an earlier reply. A `tool` message answers it by its `id`."""

    id: str | None = None
    type: Literal["function", ""] = "function"
    function: FunctionCall


class CustomCall(LenientSchema):
    """The custom tool that an earlier reply called, and the text that it gave it."""

    name: str
    input: str = ""


class CustomToolCall(LenientSchema):
    """A call to a custom tool in an earlier reply."""

    id: str | None = None
    type: Literal["custom"]
    custom: CustomCall


ToolCall = Annotated[
    Annotated[FunctionToolCall, Tag("<function>")] | Annotated[CustomToolCall, Tag("<custom>")],
    _by_kind('a call whose type is "function" or "custom"'),
]
