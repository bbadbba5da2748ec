"""What a protocol consists of: a decoder, which also names the encoder, and an error shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from gateway.errors import ApiError
from gateway.serving.chat_turn import ChatTurn
from gateway.serving.completion import CompletionInput
from gateway.serving.keeping import Recall

Body = TypeVar("Body", bound=BaseModel)
Decoded = TypeVar("Decoded", ChatTurn, CompletionInput)

ErrorShape = Callable[[ApiError], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Counting:
    """A chat protocol's route that counts a prompt's tokens."""

    path: str
    request_schema: type[BaseModel]
    decode: Callable[[Any], ChatTurn | Recall[ChatTurn]]
    """Only the turn's chat, model and ignored fields are used."""
    reply: Callable[[int], dict[str, Any]]
    reply_schema: type[BaseModel]


@dataclass(frozen=True, kw_only=True)
class WireProtocol(Generic[Body, Decoded]):
    """One generating route. A chat protocol is also served under `/conversations/{id}`."""

    path: str
    request_schema: type[Body]
    decode: Callable[[Body], Decoded | Recall[Decoded]]
    """Raises a `BadRequestError` for fields that do not go together. Only a chat may recall."""
    error_shape: ErrorShape
    """For every error on this path or below it, also one from before the body is read."""
    refusal_events: Callable[[Body, ApiError], bytes] = lambda body, error: b""
    """A whole stream to send in place of a chat's error status, for clients that need it so."""
    counting: Counting | None = None
    user_of: Callable[[Body], str] = lambda body: ""
    """The client's name for whoever it asks for, which goes in the request's log line."""

    # For the OpenAPI document.
    name: str
    tag: str
    description: str
    reply_schema: type[BaseModel]
    reply_description: str
