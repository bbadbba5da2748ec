"""The one model of a chat. Every protocol is translated into it, and nothing here knows of any.

A message is a role and its parts, in order. A `ChatInput` is the messages and all else that
decides the prompt and how the reply is read.
"""

from __future__ import annotations

from typing import Any, Literal

import msgspec
from pydantic_core import from_json

from gateway.engines.base import Grammar
from gateway.errors import BadRequestError
from gateway.json_limits import MAX_VALUES, count_values, too_many_values

Role = Literal["system", "developer", "user", "assistant", "tool"]


class Text(msgspec.Struct, frozen=True):
    """What the message says."""

    text: str


class Reasoning(msgspec.Struct, frozen=True):
    """What the model thought before it answered."""

    text: str


class MalformedJson(msgspec.Struct, frozen=True):
    """Arguments that a model got wrong, or that were cut."""

    text: str


class ToolCall(msgspec.Struct, frozen=True):
    """The model's request to run a tool."""

    id: str | None
    name: str
    arguments: str | dict[str, Any]
    """JSON text, or the object if a client sent that."""

    def parsed_arguments(self) -> Any:
        """A JSON value, which need not be an object, or else `MalformedJson`."""
        if not isinstance(self.arguments, str):
            return self.arguments
        try:
            return from_json(self.arguments.strip() or "{}", allow_inf_nan=False)
        except ValueError:
            return MalformedJson(self.arguments)


class ToolResult(msgspec.Struct, frozen=True):
    """What a tool answered. A message has at most one."""

    call_id: str
    text: str


Part = Text | Reasoning | ToolCall | ToolResult


class Message(msgspec.Struct, frozen=True):
    """One message. Its properties gather the parts of a kind, as chat templates want them."""

    role: Role
    parts: tuple[Part, ...]
    name: str | None = None

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, (Text, ToolResult))])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def answered_call_id(self) -> str | None:
        """The id of the call whose result this message holds."""
        for part in self.parts:
            if isinstance(part, ToolResult):
                return part.call_id
        return None


class Tool(msgspec.Struct, frozen=True):
    """A function that the model may call."""

    name: str
    parameters: dict[str, Any] | None
    """The JSON schema of its arguments."""
    definition: dict[str, Any]
    """As chat templates take it, with the keys in the client's order, which shows in the prompt."""
    is_strict: bool = False
    """Its arguments must fit `parameters`, also when the model chooses for itself to call it."""


class NamedTool(msgspec.Struct, frozen=True):
    """The choice that the reply be a call to this one tool."""

    name: str


class ChatInput(msgspec.Struct, frozen=True, kw_only=True):
    """All of a chat request that bears on its prompt, or on how its reply is read."""

    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    allowed_tools: frozenset[str] | None = None
    """The names that the model may call, if not all. The prompt shows every tool either way."""
    parallel_calls: bool = True
    answer_grammar: Grammar | None = None
    """The shape that the answer must have, if it is to be JSON."""
    reasoning_effort: str | None = None
    wants_thinking: bool = False
    """At the model's own level, unless there is an effort. See `Dialect.with_thinking`."""
    documents: list[dict[str, Any]] = []
    """Texts to answer from, with the keys that the template reads."""
    variables: dict[str, Any] = {}
    """Further variables for the chat template."""
    opens_reply: bool = True
    """Whether the prompt ends with the start of a new assistant message."""
    continues_last_message: bool = False
    """Leave the last message open, so that the model goes on with it."""
    pins_system_messages: bool = False
    """A later one stays in its place even if the template would move it, and so spoil the cache."""

    @property
    def template_variables(self) -> dict[str, Any]:
        return self.variables | ({"documents": self.documents} if self.documents else {})

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def may_call(self) -> bool:
        """Whether the model decides for itself to call a tool."""
        return self.tool_choice == "auto" and bool(self.tools)

    @property
    def callable_tools(self) -> list[Tool]:
        """Those that the reply may call, if it may call any."""
        choice = self.tool_choice
        names = {choice.name} if isinstance(choice, NamedTool) else self.allowed_tools
        return [tool for tool in self.tools if names is None or tool.name in names]

    @property
    def constrains_calls(self) -> bool:
        """Whether it takes a grammar to keep the calls as the request wants them."""
        is_limited = self.allowed_tools is not None or any(tool.is_strict for tool in self.tools)
        return self.forces_call or (self.may_call and is_limited)

    @property
    def is_constrained(self) -> bool:
        """Whether the reply must be calls or a typed answer, and cannot be free text."""
        return self.forces_call or self.answer_grammar is not None

    def check_arguments(self) -> None:
        """Arguments are JSON inside strings, so the limit on a body's values has not seen them."""
        texts = [
            part.arguments
            for message in self.messages
            for part in message.parts
            if isinstance(part, ToolCall) and isinstance(part.arguments, str)
        ]
        if sum(map(len, texts)) <= MAX_VALUES:
            return
        if sum(count_values(text.encode()).total for text in texts) > MAX_VALUES:
            raise too_many_values("The arguments of all tool calls", "messages")


def grammar_while_thinking() -> BadRequestError:
    return BadRequestError(
        "A response_format or forced tool call applies from the first token, "
        "so it cannot be used while the model is thinking.",
        "response_format",
    )
