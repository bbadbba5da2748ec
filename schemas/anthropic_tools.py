"""The tools that Anthropic's clients offer, and how they choose among them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from schemas.anthropic_base import Block, ChosenBy, Name
from schemas.base import LenientSchema, OpenSchema
from schemas.tools import MAX_TOOLS

_RUN_BY_CLIENTS = ("bash_", "browser_", "computer_", "memory_", "text_editor_")


class ClientTool(Block):
    """A tool that the client runs when the model calls it."""

    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = Field(
        default_factory=list
    )
    """The model reads them after the description."""
    strict: bool = False
    eager_input_streaming: bool | None = None
    """Input always streams."""


class ServerTool(LenientSchema):
    """A tool that Anthropic's servers run. It is left out, and named in `x-ignored-fields`."""

    type: Name

    @field_validator("type")
    @classmethod
    def _is_not_the_clients(cls, kind: str) -> str:
        """The client would wait for calls that cannot come."""
        if kind.startswith(_RUN_BY_CLIENTS):
            raise ValueError(
                "Only Anthropic's models know this tool. Give it a name and an input_schema instead"
            )
        if kind == "function":
            raise ValueError("That is OpenAI's form. A tool here has a name and an input_schema")
        return kind


def _who_runs(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else None
    return "<client>" if kind in (None, "custom") else "<server>"


Tool = Annotated[
    Annotated[ClientTool, Tag("<client>")] | Annotated[ServerTool, Tag("<server>")],
    Discriminator(_who_runs),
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
