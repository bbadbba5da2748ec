"""The tools that OpenAI defines and the client runs: two shells, `apply_patch` and `tool_search`.

A request gives only such a tool's type, as OpenAI's own models know the rest. Any other model is
shown a function of that name, and its call becomes the type of item that the client waits for.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from gateway.chat.messages import Message, Tool, ToolCall
from gateway.protocols.function_tools import function_tool
from schemas.responses_tools import BuiltInTool

Json = dict[str, Any]


class _Shell(msgspec.Struct, omit_defaults=True):
    commands: list[str]
    timeout_ms: int | None = None
    max_output_length: int | None = None


class _LocalShell(msgspec.Struct, omit_defaults=True):
    command: list[str]
    working_directory: str | None = None
    timeout_ms: int | None = None
    env: dict[str, str] = {}


class _Patch(msgspec.Struct, omit_defaults=True):
    type: Literal["create_file", "update_file", "delete_file"]
    path: str
    diff: str | None = None

    def __post_init__(self) -> None:
        if self.type == "delete_file":
            self.diff = None
        elif self.diff is None:
            raise ValueError("It needs a diff")


@dataclass(frozen=True, slots=True)
class _Kind:
    """One type of tool."""

    field: str
    """Where a call's item has the arguments."""
    shape: Any
    """What its clients can run."""
    description: str
    properties: Json
    required: list[str]


_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT}
_TIMEOUT = {"type": "integer", "description": "The most milliseconds to wait."}
_DIFF = (
    "To create a file: all its lines, each after a +. To update one: for each change a line @@, "
    "and then lines that start with a space if they stay, - if they go and + if they are new. "
    "Give three unchanged lines on each side, and no line numbers or file headers."
)
KINDS = {
    "shell": _Kind(
        "action",
        _Shell,
        "Runs shell commands, and gives their output.",
        {"commands": _TEXTS | {"description": "Whole command lines."}, "timeout_ms": _TIMEOUT},
        ["commands"],
    ),
    "local_shell": _Kind(
        "action",
        _LocalShell,
        "Runs a program, and gives its output.",
        {
            "command": _TEXTS | {"description": "The program, and then each of its arguments."},
            "working_directory": _TEXT,
            "timeout_ms": _TIMEOUT,
        },
        ["command"],
    ),
    "apply_patch": _Kind(
        "operation",
        _Patch,
        "Creates, updates or deletes one file.",
        {
            "type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]},
            "path": _TEXT,
            "diff": _TEXT | {"description": _DIFF},
        },
        ["type", "path"],
    ),
    "tool_search": _Kind(
        "arguments", Json, "Finds more tools, which you can then call.", {"query": _TEXT}, ["query"]
    ),
}


def built_in_tool(tool: BuiltInTool) -> Tool:
    kind = KINDS[tool.type]
    usual = {"type": "object", "properties": kind.properties, "required": kind.required}
    description, parameters = tool.description or kind.description, tool.parameters or usual
    return function_tool(tool.type, description, parameters, False)


def item_fields(call: ToolCall) -> Json | None:
    """What is particular to this call's item. None if its client could not run it."""
    if (arguments := _runnable(call)) is None:
        return None
    fields: Json = {"type": f"{call.name}_call", "call_id": call.id}
    if call.name == "local_shell":
        arguments = {"type": "exec", "env": {}} | arguments
    elif call.name == "tool_search":
        fields["execution"] = "client"
    return fields | {KINDS[call.name].field: arguments}


def call_of_item(call_id: str | None, name: str, fields: Json) -> ToolCall | None:
    """The reverse of `item_fields`. None for any other item."""
    if name not in KINDS or not isinstance(given := fields.get(KINDS[name].field), dict | str):
        return None
    return _tidy(ToolCall(call_id, name, given))


def as_sent_back(names: Collection[str], reply: Message) -> Message:
    """A reply as its client will repeat it, having seen only the arguments that it knows."""
    parts = [
        _tidy(part) if isinstance(part, ToolCall) and part.name in names else part
        for part in reply.parts
    ]
    return replace(reply, parts=tuple(parts))


def _tidy(call: ToolCall) -> ToolCall:
    arguments = _runnable(call)
    return call if arguments is None else replace(call, arguments=arguments)


def _runnable(call: ToolCall) -> Json | None:
    if not isinstance(given := call.parsed_arguments(), dict):
        return None
    try:
        arguments: Json = msgspec.to_builtins(msgspec.convert(given, KINDS[call.name].shape))
    except msgspec.ValidationError:
        return None
    return arguments
