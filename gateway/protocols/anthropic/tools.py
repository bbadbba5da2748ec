"""Anthropic's tools, and its ways to choose among them, as neutral ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gateway.chat.messages import ChatInput, NamedTool, Tool
from gateway.errors import BadRequestError, quoted
from gateway.protocols.function_tools import function_tool
from gateway.serving.json_text import to_json
from schemas import anthropic_tools as wire
from schemas.anthropic import CountTokensRequest
from schemas.tools import MAX_TOOLS


def decode_tools(body: CountTokensRequest) -> tuple[list[Tool], list[str]]:
    """The tools that the model has after the last message, and the names of those left out."""
    tools = {tool.name: _tool(tool) for tool in body.tools if isinstance(tool, wire.ClientTool)}
    left_out = [tool.type for tool in body.tools if isinstance(tool, wire.ServerTool)]
    if len(tools) + len(left_out) < len(body.tools):
        raise BadRequestError("tools: Tool names must be unique.", "tools")
    removed = set()
    for change in tool_changes(body):
        named = change.tool
        if named.type == "tool_reference":
            if change.type == "tool_removal":
                removed.add(named.name)
            elif named.name in tools:
                removed.discard(named.name)
            else:
                message = f"A tool_addition names {quoted(named.name)}, which is not in tools."
                raise BadRequestError(message, "messages")
        elif isinstance(added := named.definition, wire.ClientTool):
            tools[added.name] = _tool(added)
            removed.discard(added.name)
        else:
            left_out.append(added.type)
    if len(tools) > MAX_TOOLS:
        raise BadRequestError(f"With those added, there are over {MAX_TOOLS} tools.", "messages")
    kept = [tool for name, tool in tools.items() if name not in removed]
    return kept, [f"tools.{kind}" for kind in left_out]


def tool_changes(body: CountTokensRequest) -> Iterator[wire.ToolChangeBlock]:
    for message in body.messages:
        if message.role == "system":
            yield from (block for block in message.content if block.type != "text")


def with_tool_choice(chat: ChatInput, choice: wire.ToolChoice | None) -> ChatInput:
    if choice is None:
        return chat
    chat = replace(chat, parallel_calls=not choice.disable_parallel_tool_use)
    if choice.type != "tool":
        return replace(chat, tool_choice="required" if choice.type == "any" else choice.type)
    if choice.name is None:
        raise BadRequestError("tool_choice.name: Field required.", "tool_choice.name")
    return replace(chat, tool_choice=NamedTool(choice.name))


def _tool(tool: wire.ClientTool) -> Tool:
    description = tool.description
    if tool.input_examples:
        description = "\n".join(filter(None, [description, *_examples(tool.input_examples)]))
    return function_tool(tool.name, description, tool.input_schema, tool.strict)


def _examples(inputs: Iterable[object]) -> Iterator[str]:
    return (f"Example input: {to_json(example).decode()}" for example in inputs)
