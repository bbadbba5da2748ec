"""OpenAI's messages and tools as neutral ones. Chat completions and `/tokenize` take these."""

from __future__ import annotations

from gateway.chat.messages import (
    ChatInput,
    Message,
    Part,
    Reasoning,
    Text,
    Tool,
    ToolCall,
    ToolResult,
)
from gateway.errors import BadRequestError
from schemas import messages as wire


def decode_chat(messages: list[wire.Message], fields: wire.TemplateFields) -> ChatInput:
    if fields.continue_final_message and fields.add_generation_prompt:
        raise BadRequestError(
            "continue_final_message and add_generation_prompt cannot both be true.",
            "continue_final_message",
        )
    return ChatInput(
        messages=list(map(_message, messages)),
        tools=list(map(_tool, fields.tools)),
        variables=fields.chat_template_kwargs,
        opens_reply=not fields.continue_final_message and fields.add_generation_prompt is not False,
        continues_last_message=fields.continue_final_message,
    )


def _tool(tool: wire.Tool) -> Tool:
    function = tool.function
    return Tool(function.name, function.parameters, tool.as_sent(), bool(function.strict))


def _message(message: wire.Message) -> Message:
    if isinstance(message.content, str):
        text = message.content or message.refusal or ""
    else:
        text = "\n".join([part.text for part in message.content])
    parts: list[Part] = []
    if reasoning := message.reasoning_content or message.reasoning:
        parts.append(Reasoning(reasoning))
    if message.tool_call_id is not None:
        parts.append(ToolResult(message.tool_call_id, text))
    elif text:
        parts.append(Text(text))
    for call in message.tool_calls:
        parts.append(ToolCall(call.id, call.function.name, call.function.arguments))
    return Message(message.role, tuple(parts), message.name)
