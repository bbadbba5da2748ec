"""Anthropic's messages as neutral ones, such that a chat has the prompt that it has on any API."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gateway.chat.messages import Message, Part, Reasoning, Text, ToolCall, ToolResult
from gateway.errors import BadRequestError
from gateway.protocols.encoded_reasoning import decode_reasoning
from gateway.protocols.histories import set_off
from schemas import anthropic_blocks as wire

_BILLING_LINE = "x-anthropic-billing-header"
_ERROR_IS_NAMED_WITHIN = 24
"""As in `<tool_use_error>` and `TimeoutError:`."""


def decode_messages(messages: Sequence[wire.InputMessage]) -> list[Message]:
    history: list[Message] = []
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=-1)
    for number, message in enumerate(messages):
        if message.role == "user":
            history += _results_and_text(message)
        elif message.role == "assistant":
            history.append(_reply(message.content))
        elif message.clear_at == "never" or number > last_user:
            history += system_messages(instructions(b for b in message.content if b.type == "text"))
    if history and history[-1].role == "assistant" and not any(map(_says_any, history[-1].parts)):
        history.pop()  # An empty prefill is none.
    if not history:
        raise BadRequestError("messages: At least one must have content.", "messages")
    return history


def instructions(blocks: Iterable[wire.TextBlock]) -> str:
    """The billing line is for Anthropic. It may differ each time, which would spoil the cache."""
    texts = []
    for block in blocks:
        if not block.text.startswith(_BILLING_LINE):
            texts.append(block.text)
        elif rest := block.text.partition("\n")[2].lstrip("\r\n"):
            texts.append(rest)
    return "\n".join(texts)


def system_messages(text: str) -> list[Message]:
    return [Message("system", (Text(text),))] if text else []


def _says_any(part: Part) -> bool:
    return isinstance(part, ToolCall) or bool(part.text)


def _results_and_text(message: wire.UserMessage) -> Iterator[Message]:
    said = []
    for block in message.content:
        if block.type == "tool_result":
            yield Message("tool", (ToolResult(block.tool_use_id, _result_text(block)),))
        else:
            said.append(block)
    text = _text_of(said)
    if text or len(said) == len(message.content):
        yield Message("user", (Text(text),) if text else ())


def _result_text(result: wire.ToolResultBlock) -> str:
    """Templates have no place for `is_error`, so the text must say it."""
    text = _text_of(result.content)
    has_failed = result.is_error or result.status == "failed"
    if has_failed and "error" not in text[:_ERROR_IS_NAMED_WITHIN].lower():
        return f"Error: {text}" if text else "Error"
    return text


def _text_of(blocks: Iterable[wire.Readable]) -> str:
    return "\n".join(map(_as_text, blocks))


def _as_text(block: wire.Readable) -> str:
    if block.type == "text":
        return block.text
    if block.type == "tool_reference":
        return f"The tool {block.tool_name} is available."
    if block.type == "search_result":
        lines = [block.title, block.source, _text_of(block.content)]
    else:
        source = block.source
        body = source.data if source.type == "text" else _text_of(source.content)
        lines = [block.title, block.context, body]
    return "\n".join(filter(None, lines))


def _reply(blocks: Sequence[wire.AssistantBlock]) -> Message:
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if block.type == "text":
            texts.append(block.text)
        elif block.type == "thinking":
            thoughts.append(block.thinking or decode_reasoning(block.signature) or "")
        elif block.type == "tool_use":
            calls.append(ToolCall(block.id, block.name, block.input))
    parts: list[Part] = []
    if reasoning := _joined(thoughts):
        parts.append(Reasoning(reasoning))
    if texts:
        parts.append(Text(_joined(texts)))
    return Message("assistant", (*parts, *calls))


def _joined(texts: list[str]) -> str:
    first, *later = [text for text in texts if text] or [""]
    return "".join([first, *map(set_off, later)])
