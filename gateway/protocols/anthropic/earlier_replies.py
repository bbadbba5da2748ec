"""The assistant messages of a history as neutral replies, and the results that some of them hold.

Some clients send one reply as several messages, so those in a row are folded together. Calls to
server tools, in a history that another server began, become ordinary calls and results.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from gateway.chat.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult
from gateway.protocols.encoded_reasoning import decode_reasoning
from gateway.protocols.histories import set_off
from gateway.serving.json_text import to_json
from schemas import anthropic_blocks as wire

_ERROR_IS_NAMED_WITHIN = 24
"""As in `<tool_use_error>` and `TimeoutError:`."""


def decode_replies(row: Sequence[wire.AssistantMessage], *, is_last: bool) -> Iterator[Message]:
    """For assistant messages in a row.

    A text after another message's text is a new reply. But at the end of a history it is what the
    model added to a prefill, which may have ended inside a word.
    """
    reply = _Reply()
    for message in row:
        goes_on = reply.ends_in_text
        for block in message.content:
            if isinstance(block, wire.ServerResultBlock):
                yield from reply.messages()
                yield _server_result(block)
                reply = _Reply()
            elif goes_on and is_last and block.type == "text":
                reply.texts.append(block.text)
            else:
                if goes_on and not isinstance(block, wire.ToolUseBlock):
                    yield from reply.messages()
                    reply = _Reply()
                reply.add(block)
            goes_on = False
    if row and not any(message.content for message in row):
        yield Message("assistant", ())
    yield from reply.messages()


def as_error(text: str) -> str:
    """Templates have no place for `is_error`, so a result's text must say it."""
    if "error" in text[:_ERROR_IS_NAMED_WITHIN].lower():
        return text
    return f"Error: {text}" if text else "Error"


class _Reply:
    """Gathers blocks by their kind, as a chat completion's message has them."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[ToolCall] = []
        self._last: wire.AssistantBlock | None = None

    @property
    def ends_in_text(self) -> bool:
        return isinstance(self._last, wire.TextBlock) and not self._calls

    def add(self, block: wire.AssistantBlock) -> None:
        self._last = block
        if block.type == "text":
            _append(self.texts, block.text)
        elif block.type == "thinking":
            _append(self._thoughts, block.thinking or decode_reasoning(block.signature) or "")
        elif isinstance(block, wire.ToolUseBlock):
            sent = block.input
            arguments = sent if isinstance(sent, dict | str) else to_json(sent).decode()
            self._calls.append(ToolCall(block.id, block.name, arguments))

    def messages(self) -> list[Message]:
        """The one that it makes, unless it has had no block."""
        parts: list[Part] = []
        if reasoning := "".join(self._thoughts):
            parts.append(Reasoning(reasoning))
        if self.texts:
            parts.append(Text("".join(self.texts)))
        return [] if self._last is None else [Message("assistant", (*parts, *self._calls))]


def _append(texts: list[str], text: str) -> None:
    if not (texts and texts[-1]):
        texts[-1:] = [text]
    elif text:
        texts.append(set_off(text))


def _server_result(block: wire.ServerResultBlock) -> Message:
    content = block.content
    text = content if isinstance(content, str) else to_json(_readable(content)).decode()
    result = ToolResult(block.tool_use_id, as_error(text) if block.is_error else text)
    return Message("tool", (result,))


def _readable(value: Any) -> Any:
    """Without what only Anthropic can decrypt, the bytes of files, and marks that clients move."""
    if isinstance(value, list):
        return list(map(_readable, value))
    if not isinstance(value, dict):
        return value
    unread = ("encrypted_", "cache_control", *(["data"] if value.get("type") == "base64" else []))
    return {
        key: _readable(item)
        for key, item in value.items()
        if item is not None and not key.startswith(unread)
    }
