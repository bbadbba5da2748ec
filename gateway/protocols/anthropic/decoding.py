"""A request to `/v1/messages` as a neutral turn."""

from __future__ import annotations

from functools import partial
from itertools import takewhile

from msgspec.structs import replace

from gateway.chat.messages import ChatInput, Message
from gateway.engines.base import Grammar
from gateway.errors import BadRequestError
from gateway.generation.options import GenerationOptions, schema_grammar
from gateway.protocols.anthropic.blocks import Display, as_sent_back
from gateway.protocols.anthropic.encoder import MessageEncoder
from gateway.protocols.anthropic.history import decode_messages, instructions, system_messages
from gateway.protocols.anthropic.threads import ID_PREFIX, Setup, earlier_turns, previous_id
from gateway.protocols.anthropic.tools import server_tools, with_tool_choice, with_tools
from gateway.protocols.common import decode_sampler
from gateway.protocols.histories import check_length, in_call_order
from gateway.serving.chat_turn import ChatTurn
from gateway.serving.json_text import new_id
from gateway.serving.keeping import Keeping, Recall, Recalled
from schemas.anthropic import CountTokensRequest, MessagesRequest
from schemas.base import ignored_fields


def decode(body: CountTokensRequest) -> Recall[ChatTurn]:
    """For a request to answer, or one whose tokens are only counted."""
    return Recall(previous=previous_id(body), can_be_resent=True, then=partial(_turn, body))


def user_of(body: MessagesRequest) -> str:
    user = body.metadata.get("user_id") if isinstance(body.metadata, dict) else None
    return user if isinstance(user, str) else ""


def _turn(body: CountTokensRequest, recalled: Recalled) -> ChatTurn:
    old_setup, earlier = earlier_turns(body, recalled)
    setup = with_tools(old_setup, body)
    if "system" in body.model_fields_set:
        setup = replace(setup, instructions=instructions(body.system))
    new = in_call_order(decode_messages(body.messages), earlier)
    message_id = ID_PREFIX + new_id()

    options = GenerationOptions(model=body.model)
    stream = shows_ids = versions = False
    if isinstance(body, MessagesRequest):
        options = replace(decode_sampler(body), stop=body.stop_sequences)
        stream, shows_ids = body.stream, body.return_token_ids
        versions = body.return_weight_versions
    turn = ChatTurn(
        _chat(body, setup, earlier + new),
        options,
        stream,
        partial(MessageEncoder, message_id, _display(body), shows_ids, shows_versions=versions),
        None if stream else as_sent_back,
        ignored=ignored_fields(body) + server_tools(body),
        response_id=message_id,
        metadata=body.metadata,
    )
    if body.thread:
        carried = b"" if earlier and setup == old_setup else setup.encode()
        turn.keep = Keeping(id=message_id, messages=new, carried=carried)
    return turn


def _chat(body: CountTokensRequest, setup: Setup, messages: list[Message]) -> ChatInput:
    check_length(messages, "messages")
    is_prefilled, removed = _is_prefill(messages[-1]), set(setup.removed)
    chat = ChatInput(
        messages=system_messages(setup.instructions) + messages,
        tools=[tool for tool in setup.tools if tool.name not in removed],
        answer_grammar=_grammar(body),
        reasoning_effort=_effort(body),
        wants_thinking=body.thinking is not None and body.thinking.type != "disabled",
        variables=body.chat_template_kwargs,
        opens_reply=not is_prefilled,
        continues_last_message=is_prefilled,
        pins_system_messages=True,
    )
    return with_tool_choice(chat, body)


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
