"""Renders DeepSeek V4 and V4.1 with DeepSeek's own deepseek-recipe."""

from __future__ import annotations

import importlib
import json
import re
import secrets
from typing import Any

ENCODINGS = {"deepseek_v4": "DeepseekV4Encoding", "deepseek_v41": "DeepseekV41Encoding"}
"""The package's class for each `model_type` of a `config.json`."""

SOURCES = {
    model_type: f"{{# deepseek-recipe's {name} renders this model's chats. It reads thinking, "
    'enable_thinking, and reasoning_effort: "low", "high", "xhigh" or "max". #}'
    for model_type, name in ENCODINGS.items()
}
"""What stands for the text of a template. As there, the variables are learned from it."""

# Escaped markers and placeholders are lone surrogates, which the package cannot take. They pass
# through it as a secret word and their code.
_SURROGATE = re.compile("[\ud800-\udfff]")
_SECRET = f"x{secrets.token_hex(10)}"
_WINDOW = 1 << 16
"""Letters for one call into C, which holds the GIL until it returns."""


def template(model_type: str) -> str:
    """Raises `ModuleNotFoundError` if the package is not installed."""
    importlib.import_module("deepseek_recipe")
    return SOURCES[model_type]


def render(
    model_type: str,
    messages: list[dict[str, Any]],
    *,
    tools: list[dict[str, Any]] | None,
    add_generation_prompt: bool,
    continue_final_message: bool,
    variables: dict[str, Any],
) -> str:
    """Takes what a Jinja template takes. Raises, as one does, for what it cannot write."""
    import deepseek_recipe as recipe

    thinks = bool(variables.get("thinking", variables.get("enable_thinking", True)))
    # As the package's own conversion of a request does, this gives every reply a thought.
    filled = {"reasoning_content": ""} if thinks else {}
    last = len(messages) - 1 if continue_final_message else None
    conversation = recipe.Conversation(
        [_message(recipe, filled | _hidden(m), at == last) for at, m in enumerate(messages)],
        tools=[_tool(recipe, _hidden(tool["function"])) for tool in tools or ()],
        thinking_mode=thinks,
        reasoning_effort=variables.get("reasoning_effort"),
    )
    text = getattr(recipe, ENCODINGS[model_type])().render_conversation(conversation).prompt
    is_continued = continue_final_message and messages[-1]["role"] == "assistant"
    if not (add_generation_prompt or is_continued):  # The package has opened a reply all the same.
        text = text.rpartition(recipe.SpecialToken.Assistant.default_str())[0]
    first, *rest = text.split(_SECRET)
    return "".join([first, *(chr(int(piece[:4], 16)) + piece[4:] for piece in rest)])


def _message(recipe: Any, message: dict[str, Any], is_open: bool) -> Any:
    role, content = message["role"], message.get("content") or ""
    if role == "assistant":
        calls = [_call(recipe, call) for call in message.get("tool_calls", ())]
        return recipe.AssistantMessage(
            content, message.get("reasoning_content"), calls or None, prefix=is_open
        )
    if role == "tool":
        return recipe.ToolMessage(content, message.get("tool_call_id"))
    return {"system": recipe.SystemMessage, "user": recipe.UserMessage}[role](content)


def _call(recipe: Any, call: dict[str, Any]) -> Any:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return recipe.ToolCall(call.get("id", ""), name, text)


def _tool(recipe: Any, function: dict[str, Any]) -> Any:
    return recipe.ToolDefinition(
        function["name"], function.get("description"), function.get("parameters", {})
    )


def _hidden(value: Any) -> Any:
    """A JSON value with no lone surrogate in it."""
    if isinstance(value, str):
        windows = (value[start : start + _WINDOW] for start in range(0, len(value), _WINDOW))
        return "".join([_SURROGATE.sub(_spelled, window) for window in windows])
    if isinstance(value, dict):
        return {_hidden(key): _hidden(item) for key, item in value.items()}
    return list(map(_hidden, value)) if isinstance(value, list) else value


def _spelled(surrogate: re.Match[str]) -> str:
    return f"{_SECRET}{ord(surrogate[0]):x}"
