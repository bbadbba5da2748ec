"""A function's definition for chat templates, from a protocol that has another shape for it."""

from __future__ import annotations

from typing import Any

from gateway.chat.messages import Tool


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, is_strict: bool
) -> Tool:
    """As chat completions' clients write it, so that a conversation can change protocol."""
    given = {"description": description, "parameters": parameters, "strict": is_strict or None}
    function = {"name": name} | {key: value for key, value in given.items() if value is not None}
    return Tool(name, parameters, {"type": "function", "function": function}, is_strict)
