"""A request's tools as the flat list of functions that a model knows, and the choice among them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec.structs import replace

from gateway.chat.messages import ChatInput, Message, NamedTool, Tool
from gateway.errors import BadRequestError, quoted
from gateway.protocols import custom_tools
from gateway.protocols.function_tools import function_tool
from gateway.protocols.responses import built_in
from schemas import responses_tools as wire
from schemas.tools import MAX_TOOLS


class ClientName(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    kind: Literal["function", "custom", "built-in"] = "function"


def flat_name(name: str, namespace: str | None) -> str:
    """A tool's name as the model sees it."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """The tools of one request. One that is declared again keeps its place, and changes."""

    def __init__(self, declared: Iterable[wire.AnyTool]) -> None:
        self.hosted: list[str] = []
        """The types of the tools that were left out."""
        self._tools: dict[str, Tool] = {}
        self._names: dict[str, ClientName] = {}
        for tool in declared:
            if isinstance(tool, wire.HostedTool) or wire.is_hosted(tool):
                self.hosted.append(tool.type)
            elif isinstance(tool, wire.BuiltInTool):
                self._claim(tool.type, ClientName(tool.type, None, "built-in"))
                self._tools[tool.type] = built_in.built_in_tool(tool)
            elif isinstance(tool, wire.NamespaceTool):
                # Functions have no groups, so the first tells what the namespace is for.
                for position, member in enumerate(tool.tools):
                    self._add(member, tool.name, "" if position else tool.description)
            else:
                self._add(tool, None, "")

    @property
    def names(self) -> list[str]:
        """As the model sees them."""
        return list(self._names)

    def as_sent_back(self, reply: Message) -> Message:
        """A reply as its client will repeat it. Only of a function does it see all arguments."""

        def named(kind: str) -> set[str]:
            return {flat for flat, known in self._names.items() if known.kind == kind}

        reply = custom_tools.as_sent_back(named("custom"), reply)
        return built_in.as_sent_back(named("built-in"), reply)

    def client_name(self, flat: str) -> ClientName:
        """For a name that the model wrote, which may be that of no tool."""
        return self._names.get(flat) or ClientName(flat)

    def offer(self, chat: ChatInput, choice: wire.AnyToolChoice) -> ChatInput:
        """`chat` with these tools, and this choice among them."""
        chat = replace(chat, tools=list(self._tools.values()))
        if isinstance(choice, str):
            return replace(chat, tool_choice=choice)
        if isinstance(choice, wire.AllowedToolList):
            return self._limited(chat, choice.mode, choice.tools)
        if choice.type == "namespace":
            return self._limited(chat, "required", [choice])
        if not (names := self._named_by(choice)):
            message = (
                f"tool_choice asks for the hosted tool {quoted(choice.type)}, and none is run."
            )
            raise BadRequestError(message, "tool_choice")
        return replace(chat, tool_choice=NamedTool(names[0]))

    def _claim(self, flat: str, known: ClientName) -> None:
        if self._names.setdefault(flat, known) != known:
            raise BadRequestError(f"Two different tools are both named {quoted(flat)}.", "tools")
        if len(self._names) > MAX_TOOLS:
            raise BadRequestError(f"A request may have at most {MAX_TOOLS} tools in all.", "tools")

    def _add(self, tool: wire.CallableTool, namespace: str | None, preface: str) -> None:
        flat = flat_name(tool.name, namespace)
        self._claim(flat, ClientName(tool.name, namespace, tool.type))
        description = tool.description
        if preface:
            description = f"{preface}\n\n{description}" if description else preface
        if isinstance(tool, wire.ResponsesFunctionTool):
            self._tools[flat] = function_tool(flat, description, tool.parameters, tool.strict)
            return
        form = tool.format
        grammar = (
            (form.syntax, form.definition) if form and form.syntax and form.definition else None
        )
        self._tools[flat] = custom_tools.custom_tool(flat, description, grammar)

    def _limited(self, chat: ChatInput, mode: str, allowed: list[wire.ToolReference]) -> ChatInput:
        distinct = {(tool.type, tool.name, tool.namespace): tool for tool in allowed}.values()
        names = frozenset(name for tool in distinct for name in self._named_by(tool))
        if names and mode != "none":
            return replace(chat, tool_choice=mode, allowed_tools=names)
        if mode == "required":
            message = "tool_choice asks for a call, but allows no function or custom tool."
            raise BadRequestError(message, "tool_choice")
        return replace(chat, tool_choice="none")

    def _named_by(self, reference: wire.ToolReference) -> list[str]:
        """Flat names. A hosted tool has none."""
        name, known = reference.name, self._names
        if reference.type not in ("function", "custom", "namespace"):
            return [reference.type] if self.client_name(reference.type).kind == "built-in" else []
        if name is None:
            raise BadRequestError(f"A {reference.type} in tool_choice needs a name.", "tool_choice")
        if reference.type == "namespace":
            found = [flat for flat, tool in known.items() if tool.namespace == name]
        elif (flat := flat_name(name, reference.namespace)) in known:
            return [flat]
        elif reference.namespace:
            name, found = flat, []
        else:
            found = [flat for flat, tool in known.items() if tool.name == name]
            if len(found) > 1:
                message = (
                    f"Several namespaces have a tool named {quoted(name)}. Give its namespace."
                )
                raise BadRequestError(message, "tool_choice")
        if not found:
            raise BadRequestError(f"tools has none named {quoted(name)}.", "tool_choice")
        return found
