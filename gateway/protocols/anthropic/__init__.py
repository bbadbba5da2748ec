"""Anthropic's `POST /v1/messages`, and its route that counts tokens."""

from __future__ import annotations

from gateway.protocols.anthropic.decoding import decode, user_of
from gateway.protocols.anthropic.errors import error_shape
from gateway.protocols.base import Counting, WireProtocol
from schemas.anthropic import CountTokensRequest, MessageReply, MessagesRequest, TokenCount

__all__ = ["PROTOCOL", "error_shape"]

PROTOCOL = WireProtocol(
    path="/v1/messages",
    request_schema=MessagesRequest,
    decode=decode,
    error_shape=error_shape,
    user_of=user_of,
    counting=Counting(
        path="/v1/messages/count_tokens",
        request_schema=CountTokensRequest,
        decode=decode,
        reply=lambda count: {"input_tokens": count},
        reply_schema=TokenCount,
    ),
    name="create_message",
    tag="anthropic",
    description="Answer a chat as Anthropic's API does, with tools, thinking and typed output.",
    reply_schema=MessageReply,
    reply_description="The message or, with `stream`, its events up to `message_stop`.",
)
