"""Where a conversation's records are kept: a list of bytes under a name, with an idle lifetime.

A name is an owner, a model's namespace and an id. A list only grows, until it is deleted or expires
whole.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from gateway.caller import Hold
from gateway.conversations.leases import Leases
from gateway.conversations.namespaces import Namespaces
from gateway.conversations.reply_stores import ReplyStore
from gateway.errors import ApiError, UnavailableError

MAX_RECORDS = 1 << 16
"""In one conversation. Many small records cost more time than their bytes suggest."""
OVERHEAD = 256
"""The bytes that a store spends around a record."""
ROOM_FOR_NEW = 0.75
"""New conversations stop at this part of any limit. The rest is for live ones to grow."""
_NAMING_BYTES = 48
"""A record's first bytes hold its id, and so tell it from any other."""


@dataclass(frozen=True, slots=True)
class Seen:
    """The state of a list when it was read, by which a later append can tell that it is intact.

    If `last` is still in its place, so is all before it.
    """

    count: int = 0
    size: int = 0
    last: bytes = b""
    """The start of the last record."""

    @property
    def work_size(self) -> int:
        """What it takes to look through these records, for `run_sized`."""
        return self.count * 8 + self.size // 64

    @classmethod
    def of(cls, records: Sequence[bytes]) -> Seen:
        last = start_of(records[-1]) if records else b""
        return cls(len(records), sum(map(len, records)), last)


class StoreLimits:
    """How much one conversation, and one team, may keep."""

    def __init__(self, capacity: int, lifetime: int) -> None:
        self.capacity = capacity
        self.conversation_bytes = capacity // 16
        self.lifetime = lifetime
        self.has_several_teams = False

    def share_among(self, teams: int) -> None:
        self.has_several_teams = teams > 1

    def team_bytes(self, capacity: int) -> int:
        """With a third each, not even two teams can close a store to new conversations."""
        return capacity // 3 if self.has_several_teams else capacity

    def check_conversation(self, count: int, size: int) -> None:
        if count > MAX_RECORDS or size > self.conversation_bytes:
            raise self.too_large()

    def too_large(self) -> ApiError:
        message = (
            f"This turn would take the conversation over its limit of {self.conversation_bytes} "
            f"bytes or {MAX_RECORDS} replies."
        )
        return ApiError(413, "conversation_too_large", message)


class Store(Protocol):
    """Keeps each conversation's list of records. Each method may raise `StoreDownError`."""

    @property
    def replies(self) -> ReplyStore:
        """The stored replies, which share its capacity."""

    @property
    def leases(self) -> Leases: ...

    @property
    def namespaces(self) -> Namespaces: ...

    async def read(self, name: str, hold: Hold) -> Sequence[bytes]:
        """All of the records, or none if there is no such list. It also renews the lifetime."""

    async def read_heads(self, name: str, hold: Hold) -> tuple[Sequence[bytes], Seen]:
        """As `read`, but each record may have only its head."""

    async def read_ids(
        self, name: str, places: Sequence[int], seen: Seen, hold: Hold
    ) -> Sequence[bytes]:
        """Some of the records that were seen, with at least their ids. Raises if they are gone."""

    async def renew(self, name: str) -> bool:
        """Whether there is such a list."""

    def names(self, namespace: str, prefix: str) -> AsyncIterator[list[tuple[str, str]]]:
        """The id and the owner of each list whose id starts so, in batches and in any order."""

    async def check_room(self, name: str) -> None:
        """Raise if a new conversation must not start."""

    async def append(self, name: str, records: list[bytes], seen: Seen, *, extends: bool) -> None:
        """Add all of the records within the limits, or raise.

        If they extend what was seen, that must still be there. After a `StoreDownError` they may
        have been added. After any other `ApiError` they have not.
        """

    async def force(self, name: str, record: bytes) -> None:
        """Add a record whatever the limits."""

    async def delete(self, name: str) -> bool:
        """Whether there was such a list."""

    async def hand_over(self, heirs: Mapping[str, str]) -> None:
        """Give each of these keys' lists and replies to the owner that it maps to.

        Later calls in a key's name go there too, unless the key comes to `stand_alone`.
        """

    async def pass_on(self, name: str, heir: str) -> bool:
        """Give one list to `heir`. True if it stays, as `heir` has another with its id."""

    def stand_alone(self, keys: Collection[str]) -> None:
        """To this replica, these keys are in no team from now on."""

    async def forget_heirs(self, keys: Collection[str]) -> None:
        """The same for all others. One that never saw a key join cannot know that it has left."""

    async def close(self) -> None: ...


class StoreDownError(UnavailableError):
    """The store gave no answer."""

    def __init__(self) -> None:
        super().__init__("store_down", "The conversation store cannot be reached.")


def name_of(owner: str, namespace: str, conversation_id: str) -> str:
    return f"{owner}:{namespace}:{conversation_id}"


def matching(names: Iterable[str], namespace: str, prefix: str) -> list[tuple[str, str]]:
    """For `Store.names`."""
    start = f"{namespace}:{prefix}"
    parts = (name.partition(":") for name in names)
    return [
        (rest[len(namespace) + 1 :], owner) for owner, _, rest in parts if rest.startswith(start)
    ]


def owner_of(name: str) -> str:
    return name.partition(":")[0]


def with_owner(name: str, owner: str) -> str:
    return f"{owner}:{name.partition(':')[2]}"


def start_of(record: bytes) -> bytes:
    return record[:_NAMING_BYTES]


def fixed_cost(name: str) -> int:
    """The bytes that a store spends on a list beside its records. It may keep the name thrice."""
    return OVERHEAD + 3 * len(name.encode())


def store_full() -> UnavailableError:
    return UnavailableError("store_full", "The conversation store is full. Delete finished ones.")


def share_full() -> UnavailableError:
    message = "This team has used its share of the conversation store. Delete finished ones."
    return UnavailableError("store_full", message)


def gone() -> ApiError:
    message = "The conversation was deleted, expired or lost during this turn, which is not stored."
    return ApiError(409, "conversation_gone", message)
