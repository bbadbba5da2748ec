"""OpenAI's tools, its ways to choose among them and its calls in a history, as neutral ones."""

from __future__ import annotations

from msgspec.structs import replace

from gateway.chat.messages import ChatInput, NamedTool, Tool, ToolCall
from gateway.errors import BadRequestError, quoted
from gateway.protocols.custom_tools import custom_call, custom_tool
from schemas import tools as wire
from schemas.openai import ChatRequest


def decode_tool(tool: wire.Tool) -> Tool:
    if isinstance(tool, wire.CustomTool):
        custom = tool.custom
        given = custom.format.grammar if custom.format else None
        grammar = (given.syntax, given.definition) if given else None
        return custom_tool(custom.name, custom.description, grammar)
    function = tool.function
    return Tool(function.name, function.parameters, tool.as_sent(), bool(function.strict))


def decode_call(call: wire.ToolCall) -> ToolCall:
    if isinstance(call, wire.CustomToolCall):
        return custom_call(call.id, call.custom.name, call.custom.input)
    return decode_function_call(call.id, call.function)


def decode_function_call(call_id: str | None, function: wire.FunctionCall) -> ToolCall:
    return ToolCall(call_id, function.name, function.arguments)


def custom_tool_names(body: ChatRequest) -> frozenset[str]:
    names = frozenset(tool.custom.name for tool in body.tools if isinstance(tool, wire.CustomTool))
    for tool in body.tools if names else ():
        if isinstance(tool, wire.FunctionTool) and tool.function.name in names:
            message = f"A function and a custom tool are both named {quoted(tool.function.name)}."
            raise BadRequestError(message, "tools")
    return names


def with_tool_choice(chat: ChatInput, body: ChatRequest) -> ChatInput:
    if body.functions:
        return _with_functions(chat, body)
    if body.function_call is not None and (body.tools or not isinstance(body.function_call, str)):
        message = "function_call chooses among functions. With tools, use tool_choice."
        raise BadRequestError(message, "function_call")
    chat, choice = replace(chat, parallel_calls=body.parallel_tool_calls), body.tool_choice
    if isinstance(choice, wire.AllowedToolsChoice):
        return _with_allowed_tools(chat, choice.allowed_tools)
    return replace(chat, tool_choice=choice if isinstance(choice, str) else NamedTool(choice.name))


def _with_functions(chat: ChatInput, body: ChatRequest) -> ChatInput:
    if body.tools or body.tool_choice != "auto":
        message = "Use either functions and function_call, or tools and tool_choice."
        raise BadRequestError(message, "functions")
    tools, choice = list(map(decode_tool, body.functions)), body.function_call or "auto"
    if not isinstance(choice, str) and all(tool.name != choice.name for tool in tools):
        message = f"functions has none named {quoted(choice.name)}."
        raise BadRequestError(message, "function_call")
    return replace(
        chat,
        tools=tools,
        tool_choice=choice if isinstance(choice, str) else NamedTool(choice.name),
        parallel_calls=False,  # The reply has room for one call.
    )


def _with_allowed_tools(chat: ChatInput, allowed: wire.AllowedTools) -> ChatInput:
    names = frozenset(tool.name for tool in allowed.tools)
    if unknown := names.difference(tool.name for tool in chat.tools):
        raise BadRequestError(f"tools has none named {quoted(min(unknown))}.", "tool_choice")
    if names:
        return replace(chat, tool_choice=allowed.mode, allowed_tools=names)
    if allowed.mode == "required":
        raise BadRequestError("tool_choice asks for a call, but allows no tool.", "tool_choice")
    return replace(chat, tool_choice="none")
