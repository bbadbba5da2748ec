"""Finds the stored turn that a request's messages go on from.

Messages are compared by what they say. Clients serialize arguments anew, trim content, add fields,
rename calls and drop reasoning, and none of that makes it another reply.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from hashlib import sha256
from typing import Any

from gateway.chat.template import arguments_of, reasoning_of, text_of
from gateway.conversations.turns import Tree, Turn
from schemas.messages import Message
from schemas.openai import ChatRequest


def first_key(request: ChatRequest, adapter: str | None) -> bytes:
    """The digest of what a template writes once, at the top. A change to it starts a new tree."""
    tools = [tool.as_sent() for tool in request.tools]
    return _digest(
        b"", _canonical([tools, request.chat_template_kwargs, request.reasoning_effort, adapter])
    )


def keys_of(key: bytes, messages: Iterable[Message]) -> list[bytes]:
    """The digest of the messages so far: before any, and after each."""
    keys = [key]
    for message in messages:
        text, label = text_of(message), f"{message.role} {message.name!r}"
        if message.role == "assistant":
            calls = [(call.function.name, arguments_of(call)) for call in message.tool_calls]
            text, label = text.strip(), _canonical(calls)
        keys.append(_digest(keys[-1], f"{len(label)} {label}{text}"))
    return keys


def details_of(reply: Message) -> list[bytes]:
    reasoning = reasoning_of(reply).strip()
    return [_digest(b"", d) for d in (reasoning, *(call.id for call in reply.tool_calls)) if d]


def find_parent(tree: Tree, messages: list[Message], keys: list[bytes]) -> tuple[Turn, int] | None:
    """The turn that ends the longest matching history, and how many messages that is."""
    by_key: dict[bytes, list[Turn]] = {}
    for turn in tree.turns.values():
        by_key.setdefault(turn.key, []).append(turn)
    for count in range(len(messages), 0, -1):
        if candidates := by_key.get(keys[count]):
            return _likeliest(candidates, tree, messages[:count]), count
    return None


def find_cut_reply(tree: Tree, messages: list[Message], key: bytes) -> Turn | None:
    """The turn whose reply is the last message, if `max_tokens` ended it."""
    cut = [t for t in tree.turns.values() if t.key == key and t.finish_reason == "length"]
    if not text_of(messages[-1]).strip():  # It was cut while thinking, so that is all it says.
        thought = details_of(messages[-1])
        cut = [turn for turn in cut if thought and turn.details == thought]
    return _likeliest(cut, tree, messages) if cut else None


def _likeliest(candidates: list[Turn], tree: Tree, history: list[Message]) -> Turn:
    """Of replies that say the same: the one with the client's details, unanswered, or newest."""
    if len(candidates) == 1:
        return candidates[0]
    details = {detail for message in history for detail in details_of(message)}

    def fit(turn: Turn) -> tuple[int, bool]:
        shared = sum(detail in details for step in tree.path_to(turn) for detail in step.details)
        return shared, turn.id not in tree.parents

    return max(reversed(candidates), key=fit)


def _digest(key: bytes, text: str) -> bytes:
    return sha256(key + text.encode()).digest()[:16]


def _canonical(value: Any) -> str:
    return json.dumps(_whole_floats_as_integers(value), sort_keys=True)


def _whole_floats_as_integers(value: Any) -> Any:
    """JavaScript writes 1.0 back as 1."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, dict):
        return {key: _whole_floats_as_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_whole_floats_as_integers, value))
    return value
