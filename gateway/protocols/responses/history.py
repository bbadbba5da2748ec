"""A request's items as neutral messages.

A reply is one message to a chat template, but comes back as several items: its reasoning, its text
and each of its calls. Those are folded together, so that the prompt is that of the same chat on
any other protocol.
"""

from __future__ import annotations

from collections.abc import Iterable

from gateway.chat.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult
from gateway.protocols.custom_tools import custom_call
from gateway.protocols.encoded_reasoning import decode_reasoning
from gateway.protocols.histories import set_off
from gateway.protocols.responses.hosted import parts_of_hosted
from gateway.protocols.responses.ids import place_of
from gateway.protocols.responses.tools import Toolbox, flat_name
from schemas import responses_items as wire
from schemas.responses_tools import AnyTool

_CIPHERTEXT_START = "gAAAA"
"""What OpenAI encrypts is a Fernet token."""


def text_of(content: wire.Content, separator: str = "\n") -> str:
    return content if isinstance(content, str) else separator.join([p.text for p in content])


class FoldedItems:
    """All that a list of items says. No item may be a reference."""

    def __init__(self, items: Iterable[wire.Item]) -> None:
        self.messages: list[Message] = []
        self.tools: list[AnyTool] = []
        """Those that items declare."""
        self.ignored: list[str] = []
        self._reply: list[Part] = []
        self._reply_id: str | None = None
        """The response that the open reply's items came from, if their ids tell."""
        self._kinds_said: set[type[Part]] = set()
        for item in items:
            self._add(item)
        self._end_reply()

    def _add(self, item: wire.Item) -> None:
        if isinstance(item, wire.MessageItem):
            self._add_message(item)
        elif isinstance(item, wire.AgentMessageItem):
            self._add_message(wire.MessageItem(role="user", content=self._said_by_agent(item)))
        elif isinstance(item, wire.ReasoningItem):
            if text := self._reasoning_of(item):
                self._add_to_reply(Reasoning(text), item.id)
        elif isinstance(item, wire.FunctionCallItem):
            name = flat_name(item.name, item.namespace)
            self._add_to_reply(ToolCall(item.call_id, name, item.arguments), item.id)
        elif isinstance(item, wire.CustomCallItem):
            name = flat_name(item.name, item.namespace)
            self._add_to_reply(custom_call(item.call_id, name, item.input), item.id)
        elif isinstance(item, wire.CallOutputItem):
            self._add_result(ToolResult(item.call_id, text_of(item.output)))
        elif isinstance(item, wire.AdditionalToolsItem):
            self._add_tools(item)
        else:
            assert isinstance(item, wire.HostedItem)
            self._add_hosted(item)

    def _add_message(self, item: wire.MessageItem) -> None:
        text = text_of(item.content)
        if item.role != "assistant":
            self._end_reply()
            self.messages.append(Message(item.role, (Text(text),) if text else ()))
            return
        if self._reply and isinstance(self._reply[-1], Text):  # No reply has two texts in a row.
            self._end_reply()
        self._add_to_reply(Text(text), item.id)

    def _said_by_agent(self, item: wire.AgentMessageItem) -> str:
        """Codex takes for encrypted what a model gave its tool, but only OpenAI encrypts that."""
        if isinstance(item.content, str):
            return item.content
        texts = []
        for part in item.content:
            if part.encrypted_content.startswith(_CIPHERTEXT_START):
                self.ignored.append("input[].content[].encrypted_content")
            else:
                texts.append(part.text or part.encrypted_content)
        return "\n".join(texts)

    def _reasoning_of(self, item: wire.ReasoningItem) -> str:
        """Clients change the other forms, so the one that they cannot read comes first."""
        if item.encrypted_content:
            if (text := decode_reasoning(item.encrypted_content)) is not None:
                return text
            self.ignored.append("input[].encrypted_content")
        return text_of(item.content) or text_of(item.summary, "\n\n")

    def _add_tools(self, item: wire.AdditionalToolsItem) -> None:
        self.tools += item.tools
        if item.type == "tool_search_output":
            found = ", ".join(Toolbox(item.tools).names)
            self._add_result(ToolResult(item.call_id or "", found))

    def _add_hosted(self, item: wire.HostedItem) -> None:
        call, result, left_out = parts_of_hosted(item)
        if call:
            self._add_to_reply(call, item.id)
        if result:
            self._add_result(result)
        if left_out:
            self.ignored.append(left_out)

    def _add_result(self, result: ToolResult) -> None:
        self._end_reply()
        self.messages.append(Message("tool", (result,)))

    def _add_to_reply(self, part: Text | Reasoning | ToolCall, item_id: str | None) -> None:
        if (place := place_of(item_id)) and place.side == "output":
            if self._reply_id not in (None, place.response_id):
                self._end_reply()
            self._reply_id = place.response_id
        if type(part) in self._kinds_said and not isinstance(part, ToolCall):
            part = type(part)(set_off(part.text))
        self._kinds_said.add(type(part))
        self._reply.append(part)

    def _end_reply(self) -> None:
        if self._reply:
            self.messages.append(Message("assistant", tuple(self._reply)))
            self._reply, self._reply_id, self._kinds_said = [], None, set()
