"""OpenAI's messages and tools as neutral ones. Chat completions and `/tokenize` take these."""

from __future__ import annotations

from gateway.chat.messages import (
    ChatInput,
    Message,
    Part,
    Reasoning,
    Text,
    ToolResult,
)
from gateway.errors import BadRequestError
from gateway.protocols.openai_tools import decode_call, decode_function_call, decode_tool
from schemas import messages as wire


def decode_chat(messages: list[wire.Message], fields: wire.TemplateFields) -> ChatInput:
    if fields.continue_final_message and fields.add_generation_prompt:
        raise BadRequestError(
            "continue_final_message and add_generation_prompt cannot both be true.",
            "continue_final_message",
        )
    return ChatInput(
        messages=list(map(_message, messages)),
        tools=list(map(decode_tool, fields.tools)),
        reasoning_effort=fields.reasoning_effort,
        documents=fields.documents,
        variables=fields.chat_template_kwargs,
        opens_reply=not fields.continue_final_message and fields.add_generation_prompt is not False,
        continues_last_message=fields.continue_final_message,
    )


def _message(message: wire.Message) -> Message:
    text, reasoning = _text_and_reasoning(message)
    parts: list[Part] = []
    if reasoning:
        parts.append(Reasoning(reasoning))
    role = "tool" if message.role == "function" else message.role
    if message.tool_call_id is not None or role == "tool":
        parts.append(ToolResult(message.tool_call_id or "", text))
    elif text or (role == "assistant" and message.has_empty_content):
        parts.append(Text(text))
    if message.tool_calls:
        parts += map(decode_call, message.tool_calls)
    elif message.function_call:  # Some clients repeat their first tool call here.
        parts.append(decode_function_call(None, message.function_call))
    return Message(role, tuple(parts), message.name)


def _text_and_reasoning(message: wire.Message) -> tuple[str, str]:
    is_reply = message.role == "assistant"
    reasoning = message.reasoning_content or message.reasoning
    if is_reply and not reasoning:
        reasoning = message.thinking or message.thinking_blocks or message.reasoning_details
    if isinstance(message.content, str):
        return message.content or message.refusal or "", reasoning
    # Templates show reasoning only in replies, so elsewhere a thinking part is text.
    texts = [part.text for part in message.content if part.type == "text" or not is_reply]
    if is_reply and not reasoning:
        reasoning = "\n".join([p.text for p in message.content if p.type == "thinking" and p.text])
    return "\n".join(texts), reasoning
