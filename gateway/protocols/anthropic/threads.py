"""Threads: chats whose history the gateway keeps, so that a request has only what is new.

Anthropic's SDK keeps the history too. On either error here it sends all of that again.
"""

from __future__ import annotations

import msgspec

from gateway.chat.messages import Message, Tool
from gateway.errors import ApiError, BadRequestError, quoted
from gateway.serving.keeping import Recalled
from schemas.anthropic import ContinuedThread, CountTokensRequest

ID_PREFIX = "msg_"


class Setup(msgspec.Struct, frozen=True):
    """What a thread is sent only once. It is stored, so a new field needs a default."""

    instructions: str = ""
    tools: list[Tool] = []
    removed: list[str] = []
    """The names of the tools that the model does not have for now."""

    def encode(self) -> bytes:
        return msgspec.json.encode(self)


def previous_id(body: CountTokensRequest) -> str | None:
    return body.thread.previous_message_id if isinstance(body.thread, ContinuedThread) else None


def earlier_turns(body: CountTokensRequest, recalled: Recalled) -> tuple[Setup, list[Message]]:
    """What the request goes on from, which is nothing unless it continues a thread."""
    if body.thread is None:
        return Setup(), []
    if not recalled.has_store:
        raise _unsupported("This server keeps no threads, as it runs with --store none.")
    if any(m.role == "system" and m.clear_at != "never" for m in body.messages):
        raise _unsupported("A thread keeps every message, so clear_at cannot be honoured.")
    if (previous := previous_id(body)) is None:
        return Setup(), []
    history = recalled.history
    if history is None or not (history.carried and previous.startswith(ID_PREFIX)):
        message = (
            f"No thread has the message {quoted(previous)}. It may have expired, or the store may "
            'be down. Send the whole history again, with the thread type "create".'
        )
        raise ApiError(404, "thread_not_found", message, "thread.previous_message_id")
    return msgspec.json.decode(history.carried[-1], type=Setup), history.messages


def _unsupported(reason: str) -> BadRequestError:
    message = f"{reason} Send the whole history, without thread."
    return BadRequestError(message, "thread", "thread_unsupported_request")
