"""Anthropic's messages as neutral ones, such that a chat has the prompt that it has on any API."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from gateway.chat.messages import Message, Part, Text, ToolCall, ToolResult
from gateway.errors import BadRequestError
from gateway.protocols.anthropic.earlier_replies import as_error, decode_replies
from schemas import anthropic_blocks as wire

_BILLING_LINE = "x-anthropic-billing-header"


def decode_messages(messages: Sequence[wire.InputMessage]) -> list[Message]:
    history: list[Message] = []
    last_user = max((i for i, m in enumerate(messages) if m.role == "user"), default=-1)
    replies: list[wire.AssistantMessage] = []
    for number, message in enumerate(messages):
        if message.role == "assistant":
            replies.append(message)
            continue
        history += decode_replies(replies, is_last=False)
        replies.clear()
        if message.role == "user":
            history += _results_and_text(message)
        elif message.clear_at == "never" or number > last_user:
            history += system_messages(instructions(b for b in message.content if b.type == "text"))
    history += decode_replies(replies, is_last=True)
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
    text = _text_of(result.content)
    return as_error(text) if result.is_error or result.status == "failed" else text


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
