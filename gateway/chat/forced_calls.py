"""The grammar for `tool_choice` required or named. It is plain JSON, so it suits every family."""

from __future__ import annotations

from typing import Any

from gateway.errors import BadRequestError, quoted
from gateway.generation.planning import schema_grammar
from schemas.messages import Function, Tool

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def named_call_grammar(tools: list[Tool], name: str) -> dict[str, Any]:
    for tool in tools:
        if tool.function.name == name:
            return schema_grammar(_arguments(tool.function), "tools")
    raise BadRequestError(f"tools has no function named {quoted(name)}.", "tool_choice")


def any_call_grammar(tools: list[Tool], *, parallel: bool) -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    calls = []
    for number, tool in enumerate(tools):
        home = f"tool{number}"
        schema = _rehomed(_arguments(tool.function), home)
        for section in ("$defs", "definitions"):
            definitions |= {f"{home}_{k}": v for k, v in _section(schema, section).items()}
        definitions[home] = schema
        calls.append(
            {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "enum": [tool.function.name]},
                    "arguments": {"$ref": f"#/$defs/{home}"},
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    schema = {"type": "array", "minItems": 1, "items": {"anyOf": calls}, "$defs": definitions}
    return schema_grammar(schema if parallel else schema | {"maxItems": 1}, "tools")


def _arguments(function: Function) -> dict[str, Any]:
    return {"type": "object"} | function.parameters if function.parameters else _NO_ARGUMENTS


def _section(schema: dict[str, Any], name: str) -> dict[str, Any]:
    section = schema.pop(name, None)
    return section if isinstance(section, dict) else {}


def _rehomed(value: Any, home: str) -> Any:
    """A copy whose references still hold inside a schema of several tools."""
    if isinstance(value, list):
        return [_rehomed(item, home) for item in value]
    if not isinstance(value, dict):
        return value
    copy = {key: _rehomed(item, home) for key, item in value.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
        section, _, rest = reference[2:].partition("/")
        hoisted = section in ("$defs", "definitions")
        copy["$ref"] = f"#/$defs/{home}_{rest}" if hoisted else f"#/$defs/{home}{reference[1:]}"
    return copy
