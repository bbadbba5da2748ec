"""The grammar for `tool_choice` required or named. It is plain JSON, so it suits every family."""

from __future__ import annotations

from typing import Any

from gateway.chat.messages import ChatInput, NamedTool, Tool
from gateway.engines.base import Grammar
from gateway.errors import BadRequestError, quoted
from gateway.generation.options import schema_grammar

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def forced_call_grammar(chat: ChatInput) -> Grammar:
    if not chat.tools:
        raise BadRequestError("tool_choice asks for a call, but there are no tools.", "tool_choice")
    if isinstance(chat.tool_choice, NamedTool):
        return _named_call_grammar(chat.tools, chat.tool_choice.name)
    return _any_call_grammar(chat.tools, parallel=chat.parallel_calls)


def _named_call_grammar(tools: list[Tool], name: str) -> Grammar:
    for tool in tools:
        if tool.name == name:
            return schema_grammar(_arguments(tool), "tools")
    raise BadRequestError(f"tools has no function named {quoted(name)}.", "tool_choice")


def _any_call_grammar(tools: list[Tool], *, parallel: bool) -> Grammar:
    definitions: dict[str, Any] = {}
    calls = []
    for number, tool in enumerate(tools):
        prefix = f"tool{number}"
        schema = _with_moved_references(_arguments(tool), prefix)
        for section in ("$defs", "definitions"):
            definitions |= {f"{prefix}_{k}": v for k, v in _section(schema, section).items()}
        definitions[prefix] = schema
        calls.append(
            {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "enum": [tool.name]},
                    "arguments": {"$ref": f"#/$defs/{prefix}"},
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    schema = {"type": "array", "minItems": 1, "items": {"anyOf": calls}, "$defs": definitions}
    return schema_grammar(schema if parallel else schema | {"maxItems": 1}, "tools")


def _arguments(tool: Tool) -> dict[str, Any]:
    return {"type": "object"} | tool.parameters if tool.parameters else _NO_ARGUMENTS


def _section(schema: dict[str, Any], name: str) -> dict[str, Any]:
    section = schema.pop(name, None)
    return section if isinstance(section, dict) else {}


def _with_moved_references(value: Any, prefix: str) -> Any:
    """A copy whose references still hold inside a schema of several tools."""
    if isinstance(value, list):
        return [_with_moved_references(item, prefix) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _with_moved_references(item, prefix) for key, item in value.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
        section, _, rest = reference[2:].partition("/")
        hoisted = section in ("$defs", "definitions")
        copy["$ref"] = f"#/$defs/{prefix}_{rest}" if hoisted else f"#/$defs/{prefix}{reference[1:]}"
    return copy
