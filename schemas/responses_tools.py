"""The tools that a request to `/v1/responses` offers, and how it chooses among them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Field, Tag, model_validator

from schemas.base import LenientSchema, OpenSchema
from schemas.tools import MAX_TOOLS

Name = Annotated[str, Field(min_length=1, max_length=256)]
_Several = Field(max_length=MAX_TOOLS, fail_fast=True)


def by_type(known: Collection[str], default: str, expected: str) -> Discriminator:
    """Picks a union's branch by an object's `type`. Any that is not `known` is `<other>`."""

    def tag_of(value: Any) -> str:
        if isinstance(value, BaseModel):  # It is being written out.
            value = vars(value)
        if not isinstance(value, dict):
            return "<text>" if isinstance(value, str) else ""
        kind = value.get("type") or default
        return f"<{kind}>" if isinstance(kind, str) and kind in known else "<other>"

    return Discriminator(
        tag_of, custom_error_type="shape", custom_error_message=f"Input should be {expected}"
    )


class ResponsesFunctionTool(OpenSchema):
    """A tool whose input is a JSON object. `parameters` is that object's schema."""

    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class CustomToolFormat(OpenSchema):
    """Whether a custom tool takes any text. The model is shown a grammar, but not held to it."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _has_its_grammar(self) -> CustomToolFormat:
        if self.type == "grammar" and (self.syntax is None or self.definition is None):
            raise ValueError("A grammar needs a syntax and a definition")
        return self


class ResponsesCustomTool(OpenSchema):
    """A tool whose input is one text."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: CustomToolFormat | None = None


class ShellEnvironment(OpenSchema):
    """Where a shell's commands run. Any but "local" is a container of OpenAI's."""

    type: Name


class BuiltInTool(OpenSchema):
    """A tool that OpenAI defines. If the client runs it, the model sees a function of its type."""

    type: Literal["shell", "local_shell", "apply_patch", "tool_search"]
    environment: ShellEnvironment | None = None
    execution: Literal["server", "client"] | None = None
    """Who runs a `tool_search`. The client's own may have the next two fields."""
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @property
    def is_run_by_client(self) -> bool:
        if self.type == "tool_search":
            return self.execution == "client"
        return self.environment is None or self.environment.type == "local"


class HostedTool(LenientSchema):
    """A tool that is built into OpenAI's service or models. The model is not shown it."""

    type: Name


CallableTool = ResponsesFunctionTool | ResponsesCustomTool
_Function = Annotated[ResponsesFunctionTool, Tag("<function>")]
_Custom = Annotated[ResponsesCustomTool, Tag("<custom>")]


class NamespaceTool(OpenSchema):
    """A group of tools. The model sees each as the two names, joined by `__`."""

    type: Literal["namespace"]
    name: Name
    description: str = ""
    tools: Annotated[
        list[
            Annotated[
                _Function | _Custom,
                by_type(("function", "custom"), "function", "a function or a custom tool"),
            ]
        ],
        _Several,
    ]


_BUILT_IN = ("shell", "local_shell", "apply_patch", "tool_search")
AnyTool = Annotated[
    _Function
    | _Custom
    | Annotated[NamespaceTool, Tag("<namespace>")]
    | Annotated[BuiltInTool, Tag("<shell>")]
    | Annotated[BuiltInTool, Tag("<local_shell>")]
    | Annotated[BuiltInTool, Tag("<apply_patch>")]
    | Annotated[BuiltInTool, Tag("<tool_search>")]
    | Annotated[HostedTool, Tag("<other>")],
    by_type(("function", "custom", "namespace", *_BUILT_IN), "function", "a tool"),
]
AnyTools = Annotated[list[AnyTool], _Several]


def is_hosted(tool: AnyTool) -> bool:
    """Whether the server would have to run it."""
    if isinstance(tool, BuiltInTool):
        return not tool.is_run_by_client
    return isinstance(tool, HostedTool)


class ToolReference(OpenSchema):
    """Names a function, a custom tool or a namespace, or else only a tool's type."""

    type: Name
    name: Name | None = None
    namespace: Name | None = None


class AllowedToolList(OpenSchema):
    """Narrows the choice, and leaves the prompt and so its cached prefix as they are."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required", "none"] = "auto"
    tools: Annotated[list[ToolReference], _Several]


AnyToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<text>")]
    | Annotated[AllowedToolList, Tag("<allowed_tools>")]
    | Annotated[ToolReference, Tag("<other>")],
    by_type(("allowed_tools",), "", '"none", "auto", "required", a named tool or allowed_tools'),
]
