"""The protocols that the gateway serves. A new one is added to one of these lists."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Any

from gateway.protocols import anthropic, native, openai_chat, openai_completions, vllm_tokens
from gateway.protocols.base import ErrorShape, WireProtocol
from gateway.protocols.common import error_body
from gateway.protocols.responses import protocol as responses
from gateway.serving.chat_turn import ChatTurn
from gateway.serving.completion import CompletionInput

COMPLETION_PROTOCOLS: list[WireProtocol[Any, CompletionInput]] = [
    native.PROTOCOL,
    openai_completions.PROTOCOL,
    vllm_tokens.PROTOCOL,
]
CHAT_PROTOCOLS: list[WireProtocol[Any, ChatTurn]] = [
    openai_chat.PROTOCOL,
    responses.PROTOCOL,
    anthropic.PROTOCOL,
]
_IN_A_CONVERSATION = re.compile(r"^/conversations/[^/]+")


def error_shape_of(path: str, header_names: Container[bytes] = ()) -> ErrorShape:
    """For a request's path, which may be that of a protocol under a conversation.

    On any other path, such as the model list, Anthropic's clients are known by a header.
    """
    path = _IN_A_CONVERSATION.sub("", path)
    protocols: list[WireProtocol[Any, Any]] = [*COMPLETION_PROTOCOLS, *CHAT_PROTOCOLS]
    shapes = (p.error_shape for p in protocols if f"{path}/".startswith(f"{p.path}/"))
    return next(
        shapes, anthropic.error_shape if b"anthropic-version" in header_names else error_body
    )
