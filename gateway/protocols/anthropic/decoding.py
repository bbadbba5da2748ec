"""A request to `/v1/messages` as a neutral turn."""

from __future__ import annotations

from functools import partial
from itertools import takewhile

from gateway.chat.messages import ChatInput, Message
from gateway.engines.base import Grammar
from gateway.errors import BadRequestError
from gateway.generation.options import GenerationOptions, schema_grammar
from gateway.protocols.anthropic.blocks import Display, as_sent_back
from gateway.protocols.anthropic.encoder import MessageEncoder
from gateway.protocols.anthropic.history import decode_history
from gateway.protocols.anthropic.tools import decode_tools, with_tool_choice
from gateway.protocols.common import decode_sampler
from gateway.serving.chat_turn import ChatTurn
from gateway.serving.json_text import new_id
from schemas.anthropic import CountTokensRequest, MessagesRequest
from schemas.base import ignored_fields


def decode(body: MessagesRequest) -> ChatTurn:
    options = decode_sampler(body)
    options.stop = body.stop_sequences
    return _turn(body, options, stream=body.stream, shows_ids=body.return_token_ids)


def decode_for_counting(body: CountTokensRequest) -> ChatTurn:
    return _turn(body, GenerationOptions(model=body.model), stream=False, shows_ids=False)


def _turn(
    body: CountTokensRequest, options: GenerationOptions, *, stream: bool, shows_ids: bool
) -> ChatTurn:
    if body.thread:
        raise BadRequestError("No threads.", "thread", "thread_unsupported_request")
    tools, left_out = decode_tools(body)
    messages = decode_history(body.system, body.messages)
    is_prefilled = _is_prefill(messages[-1])
    chat = ChatInput(
        messages=messages,
        tools=tools,
        answer_grammar=_grammar(body),
        reasoning_effort=_effort(body),
        wants_thinking=body.thinking is not None and body.thinking.type != "disabled",
        variables=body.chat_template_kwargs,
        opens_reply=not is_prefilled,
        continues_last_message=is_prefilled,
    )
    return ChatTurn(
        with_tool_choice(chat, body.tool_choice),
        options,
        stream,
        partial(MessageEncoder, f"msg_{new_id()}", _display(body), shows_ids),
        None if stream else as_sent_back,
        ignored=ignored_fields(body) + left_out,
    )


def _is_prefill(last: Message) -> bool:
    return last.role == "assistant" and not last.tool_calls


def _grammar(body: CountTokensRequest) -> Grammar | None:
    given = body.output_config.format if body.output_config else None
    if given and body.output_format:
        message = "Give output_config.format or output_format, not both."
        raise BadRequestError(message, "output_format")
    given = given or body.output_format
    return schema_grammar(given.definition, "output_config.format") if given else None


def _effort(body: CountTokensRequest) -> str | None:
    if body.thinking and body.thinking.type == "disabled":
        return "none"
    for message in takewhile(lambda m: m.role != "assistant", reversed(body.messages)):
        if message.role == "system" and message.output_config and message.output_config.effort:
            return message.output_config.effort
    return body.output_config.effort if body.output_config else None


def _display(body: CountTokensRequest) -> Display:
    if body.thinking is None:
        return "shown"
    if body.thinking.type == "disabled":  # Some models think whatever they are told.
        return "left out"
    return "omitted" if body.thinking.display == "omitted" else "shown"
