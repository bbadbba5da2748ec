"""The protocols that the gateway serves. A new one is added to one of these lists."""

from __future__ import annotations

from typing import Any

from gateway.protocols import native, openai_chat, openai_completions
from gateway.protocols.base import ErrorShape, WireProtocol
from gateway.protocols.common import error_body
from gateway.serving.chat_turn import ChatTurn
from gateway.serving.completion import Completion

COMPLETION_PROTOCOLS: list[WireProtocol[Any, Completion]] = [
    native.PROTOCOL,
    openai_completions.PROTOCOL,
]
CHAT_PROTOCOLS: list[WireProtocol[Any, ChatTurn]] = [openai_chat.PROTOCOL]


def error_shape_of(path: str) -> ErrorShape:
    """For a request's path, which may be that of a protocol under a conversation."""
    protocols: list[WireProtocol[Any, Any]] = [*COMPLETION_PROTOCOLS, *CHAT_PROTOCOLS]
    return next((p.error_shape for p in protocols if path.endswith(p.path)), error_body)
