"""The tools that Anthropic's clients offer, and how they choose among them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from schemas.anthropic_base import Block, ChosenBy, Name
from schemas.base import LenientSchema, OpenSchema
from schemas.tools import MAX_TOOLS

_BUILT_IN = ("bash", "memory", "text_editor")


class OfferedTool(Block):
    """A tool that the client runs when the model calls it."""

    name: Name
    input_examples: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field(
        default_factory=list
    )
    """The model reads them after the description."""
    strict: bool = False
    eager_input_streaming: bool | None = None
    """Input always streams."""


class ClientTool(OfferedTool):
    """A tool that the client defines."""

    type: Literal["custom"] = "custom"
    description: str | None = None
    input_schema: dict[str, Any]


class BuiltInTool(OfferedTool):
    """Anthropic's bash, text editor or memory tool. The gateway defines it for the model."""

    type: Name


class ServerTool(LenientSchema):
    """A tool that Anthropic's servers run. It is left out, and named in `x-ignored-fields`."""

    type: Name

    @field_validator("type")
    @classmethod
    def _is_not_the_clients(cls, kind: str) -> str:
        """The client would wait for calls that cannot come."""
        if kind.startswith(("browser_", "computer_")):
            raise ValueError("This tool needs screenshots, and images are not supported")
        if kind == "function":
            raise ValueError("That is OpenAI's form. A tool here has a name and an input_schema")
        return kind


def without_date(kind: str) -> str:
    return kind.rpartition("_")[0]


def _class_of(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind in (None, "custom"):
        return "<client>"
    return "<built in>" if isinstance(kind, str) and without_date(kind) in _BUILT_IN else "<server>"


Tool = Annotated[
    Annotated[ClientTool, Tag("<client>")]
    | Annotated[BuiltInTool, Tag("<built in>")]
    | Annotated[ServerTool, Tag("<server>")],
    Discriminator(_class_of),
]
Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class ToolChoice(OpenSchema):
    """Whether the model may call a tool, must call any, must call the one named, or may not."""

    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class ToolByName(OpenSchema):
    """A tool that has been defined before."""

    type: Literal["tool_reference"]
    name: Name


class ToolByDefinition(OpenSchema):
    """A new tool, or one in the place of another of its name."""

    type: Literal["tool_definition"]
    definition: Tool


class ToolAdditionBlock(Block):
    """Gives the model a tool from here on."""

    type: Literal["tool_addition"]
    tool: Annotated[ToolByName | ToolByDefinition, ChosenBy("type")]


class ToolRemovalBlock(Block):
    """Takes a tool away from here on."""

    type: Literal["tool_removal"]
    tool: Annotated[ToolByName, ChosenBy("type")]


ToolChangeBlock = ToolAdditionBlock | ToolRemovalBlock
