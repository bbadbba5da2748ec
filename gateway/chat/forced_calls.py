"""The grammar that forces a call from a model whose own syntax is not known. It is plain JSON."""

from __future__ import annotations

from typing import Any

from gateway.chat.grammars.calls import arguments_schema, naming_faults
from gateway.chat.grammars.schemas import Budget, Document
from gateway.chat.messages import ChatInput, NamedTool, Tool
from gateway.engines.base import Grammar
from gateway.generation.options import schema_grammar


def forced_call_grammar(chat: ChatInput) -> Grammar:
    tools = chat.callable_tools
    if isinstance(chat.tool_choice, NamedTool):
        return schema_grammar(arguments_schema(tools[0]), "tools")
    definitions: dict[str, Any] = {}
    calls = []
    budget = Budget()
    for number, tool in enumerate(tools):
        arguments = _arguments(tool, budget, f"tool{number}_")
        definitions |= arguments.pop("$defs", {})
        calls.append(
            {
                "type": "object",
                "properties": {
                    "name": {"type": "string", "enum": [tool.name]},
                    "arguments": arguments,
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
        )
    schema = {"type": "array", "minItems": 1, "items": {"anyOf": calls}, "$defs": definitions}
    return schema_grammar(schema if chat.parallel_calls else schema | {"maxItems": 1}, "tools")


def _arguments(tool: Tool, budget: Budget, prefix: str) -> Any:
    schema = arguments_schema(tool)
    with naming_faults(tool):
        return Document(schema, budget, is_strict=tool.is_strict).standalone(schema, prefix)
