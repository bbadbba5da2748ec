"""Where stored replies are kept: each is some named bytes, and may follow another reply.

Using a reply renews it and then each reply before it. So no reply is older than one that follows
it, and both expiry and eviction take a chain from its end, never from its root.

Replies have only room that conversations leave, and give it back when those want it. The team that
holds the most loses its oldest reply first, so no team can push another below an equal share.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from typing import Protocol

from gateway.caller import Hold
from gateway.errors import ApiError

MAX_CHAIN = 1 << 14
"""Replies in one chain. Each use of its last visits them all."""
MAX_REPLY_BYTES = 64 << 20
REPLY_OVERHEAD = 1536
"""The bytes that a store spends around a reply."""
LISTED_AT_ONCE = 1000
DELETED = "deleted"
"""The field that marks a deleted reply which later ones still need."""

Fields = Mapping[str, bytes]


class ReplyStore(Protocol):
    """Keeps each owner's replies apart. Each method may raise an `UnavailableError`."""

    async def put(self, owner: str, reply_id: str, parent: str, fields: Fields) -> bool:
        """Add or replace a reply, and say whether it is kept. A first one has the parent "".

        It is not kept if its parent is gone, or if its chain would outgrow an equal share of the
        room, or half of it.
        """

    async def use(self, owner: str, reply_ids: Sequence[str]) -> list[str]:
        """Renew those that are not gone or deleted. Gives them and all before, parents first."""

    async def read(
        self, owner: str, reply_ids: Sequence[str], names: Sequence[str], hold: Hold
    ) -> list[Fields]:
        """Those of these fields that each reply has."""

    async def after(self, owner: str, reply_id: str, most: int) -> list[str]:
        """At most `most` of the replies that follow one, however far on, parents first."""

    async def add_to(self, owner: str, reply_id: str, name: str, data: bytes, most: int) -> bool:
        """Append to a reply's field, unless the reply is gone. It may have `most` bytes."""

    def firsts(self, namespace: str, prefix: str) -> AsyncIterator[list[tuple[str, str]]]:
        """As `Store.names`, for the replies that follow none but deleted ones."""

    async def delete(self, owner: str, reply_id: str, private: Collection[str]) -> bool:
        """Whether there was such a reply.

        While others follow it, it only gains `DELETED` and loses its `private` fields.
        """


def room_for_replies(capacity: int, unused_by_conversations: int) -> int:
    return min(capacity // 2, unused_by_conversations)


def field_too_large(name: str, most: int) -> ApiError:
    message = f"A stored reply may have at most {most} bytes of {name}."
    return ApiError(413, "conversation_too_large", message)


def cost_of(fields: Fields) -> int:
    return REPLY_OVERHEAD + sum(map(len, fields.values()))
