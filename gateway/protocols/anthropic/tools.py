"""Anthropic's tools, and its ways to choose among them, as neutral ones."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from gateway.chat.messages import ChatInput, NamedTool, Tool
from gateway.errors import BadRequestError, quoted
from gateway.protocols.anthropic.builtin_tools import DEFINITIONS
from gateway.protocols.anthropic.threads import Setup
from gateway.protocols.function_tools import function_tool
from gateway.serving.json_text import to_json
from schemas import anthropic_tools as wire
from schemas.anthropic import CountTokensRequest
from schemas.tools import MAX_TOOLS


def with_tools(setup: Setup, body: CountTokensRequest) -> Setup:
    """The request's own tools in place of a thread's, and then the changes in its messages."""
    if "tools" in body.model_fields_set:
        own = [_tool(tool) for tool in body.tools if not isinstance(tool, wire.ServerTool)]
        setup = replace(setup, tools=own, removed=[])
    tools, removed = {tool.name: tool for tool in setup.tools}, set(setup.removed)
    if len(tools) < len(setup.tools):
        raise BadRequestError("tools: Each must have a name of its own.", "tools")
    for change in _changes(body):
        named = change.tool
        if named.type == "tool_definition":
            if not isinstance(added := named.definition, wire.ServerTool):
                tools[added.name] = _tool(added)
                removed.discard(added.name)
        elif change.type == "tool_removal":
            removed.add(named.name)
        elif named.name in tools:
            removed.discard(named.name)
        else:
            message = f"A tool_addition names {quoted(named.name)}, which is not in tools."
            raise BadRequestError(message, "messages")
    if len(tools) > MAX_TOOLS:
        raise BadRequestError(f"With those added, there are over {MAX_TOOLS} tools.", "messages")
    return replace(setup, tools=list(tools.values()), removed=sorted(tools.keys() & removed))


def server_tools(body: CountTokensRequest) -> list[str]:
    """The names, for the header of ignored fields, of the tools that nobody here could run."""
    added = [c.tool.definition for c in _changes(body) if c.tool.type == "tool_definition"]
    tools = [*body.tools, *added]
    return [f"tools[type={tool.type}]" for tool in tools if isinstance(tool, wire.ServerTool)]


def with_tool_choice(chat: ChatInput, body: CountTokensRequest) -> ChatInput:
    if (choice := body.tool_choice) is None:
        return chat
    if choice.type in ("any", "tool") and not chat.tools and server_tools(body):
        message = "tool_choice asks for a server tool, such as web_search, and none is run here."
        raise BadRequestError(message, "tool_choice")
    chat = replace(chat, parallel_calls=not choice.disable_parallel_tool_use)
    if choice.type != "tool":
        return replace(chat, tool_choice="required" if choice.type == "any" else choice.type)
    if choice.name is None:
        raise BadRequestError("tool_choice.name: Field required.", "tool_choice.name")
    return replace(chat, tool_choice=NamedTool(choice.name))


def _tool(tool: wire.ClientTool | wire.BuiltInTool) -> Tool:
    if isinstance(tool, wire.ClientTool):
        description, schema = tool.description, tool.input_schema
    else:
        description, schema = DEFINITIONS[wire.without_date(tool.type)]
    if tool.input_examples:
        description = "\n".join(filter(None, [description, *_examples(tool.input_examples)]))
    return function_tool(tool.name, description, schema, tool.strict)


def _examples(inputs: Iterable[object]) -> Iterator[str]:
    return (f"Example input: {to_json(example).decode()}" for example in inputs)


def _changes(body: CountTokensRequest) -> Iterator[wire.ToolChangeBlock]:
    for message in body.messages:
        if message.role == "system":
            yield from (block for block in message.content if block.type != "text")
