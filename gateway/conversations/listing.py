"""Finds the conversations of every team by the start of their ids, a page at a time."""

from __future__ import annotations

from bisect import bisect_left
from typing import Literal, NamedTuple

from gateway.conversations.conversations import Conversations
from gateway.conversations.namespaces import StoredModel
from gateway.pacing import take_turn

Kind = Literal["conversations", "replies"]


class Entry(NamedTuple):
    """Two teams may use one id, so only both fields name a conversation."""

    id: str
    owner: str


async def page_of(
    conversations: Conversations,
    model: StoredModel,
    kind: Kind,
    prefix: str,
    after: Entry,
    limit: int,
    owner: str | None = None,
) -> tuple[list[Entry], bool]:
    """The first entries after `after` in sorted order, and whether more follow.

    With an `owner`, only that one's. A chain of stored replies has the id of its first. Listing
    renews nothing.
    """
    conversations.check_on()
    await conversations.joining.wait(owner)
    store = conversations.store
    namespace = await store.namespaces.of(model)
    batches = store.replies.firsts if kind == "replies" else store.names
    found: list[tuple[str, str]] = []  # Kept in order, so that no one sort is long.
    async for batch in batches(namespace, prefix):
        for entry in batch:
            if owner not in (None, entry[1]):
                continue
            place = bisect_left(found, entry)
            # A store may give a name twice.
            if entry > after and place <= limit and found[place : place + 1] != [entry]:
                found.insert(place, entry)
        del found[limit + 1 :]
        await take_turn()
    return [*map(Entry._make, found[:limit])], len(found) > limit
