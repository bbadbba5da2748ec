"""Gives a protocol's decoder the stored replies that it asks for."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from typing import TypeVar

from gateway.caller import Caller, Hold
from gateway.conversations.conversations import Conversations
from gateway.conversations.replies import Earlier
from gateway.conversations.reply_fields import CARRIED, MESSAGES, unpack_messages
from gateway.conversations.stores import StoreDownError
from gateway.serving.keeping import History, Recall, Recalled
from gateway.threads import run_sized

T = TypeVar("T")

_REPLY_BYTES = 2048
"""The memory that the objects of an earlier turn take, beside its texts."""


async def recall(
    decoded: T | Recall[T], conversations: Conversations, caller: Caller, hold: Hold
) -> tuple[T, Earlier]:
    """Finish a decoding. What was read for it counts as part of the request's body from then on."""
    if not isinstance(decoded, Recall):
        return decoded, Earlier()
    replies, earlier, documents = conversations.replies, None, {}
    if decoded.previous is not None or decoded.documents:
        await conversations.joining.wait(caller.owner)
    if decoded.previous is not None:
        with suppress(StoreDownError) if decoded.can_be_resent else nullcontext():
            earlier = await replies.earlier(caller.owner, decoded.previous, hold)
    if decoded.documents:
        documents = await replies.referred_to(caller.owner, decoded.documents, hold)

    turns = earlier.replies if earlier else ()
    size = sum(map(len, documents.values()))
    size += sum(len(fields[MESSAGES]) + len(fields.get(CARRIED, b"")) for fields in turns)
    hold(size + _REPLY_BYTES * len(turns))
    caller.work_size += size

    def finish() -> T:
        history = History(
            [message for fields in turns for message in unpack_messages(fields[MESSAGES])],
            [fields[CARRIED] for fields in turns if CARRIED in fields],
        )
        return decoded.then(Recalled(conversations.is_on, history if turns else None, documents))

    return await run_sized(caller.work_size, finish), earlier or Earlier()
