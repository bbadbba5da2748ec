"""Stored replies in this process's memory."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from itertools import islice
from time import monotonic

import msgspec

from gateway.caller import Hold
from gateway.conversations.reply_fields import MODEL
from gateway.conversations.reply_stores import (
    DELETED,
    LISTED_AT_ONCE,
    MAX_CHAIN,
    Fields,
    cost_of,
    field_too_large,
)
from gateway.pacing import take_turn


class _Reply(msgspec.Struct, gc=False):
    parent: str
    fields: Fields
    cost: int
    used: float = 0.0


class _Account:
    """One owner's replies."""

    def __init__(self) -> None:
        self.cost = 0
        self.replies: OrderedDict[str, _Reply] = OrderedDict()
        """Least recently used first."""
        self.children: dict[str, dict[str, None]] = {}
        """The inner ones are ordered sets, which the collector skips."""

    def is_live(self, reply_id: str) -> bool:
        return reply_id in self.replies and DELETED not in self.replies[reply_id].fields

    def back_from(self, reply_id: str, known: Collection[str] = ()) -> Iterator[str]:
        while reply_id and reply_id not in known:
            yield reply_id
            reply_id = self.replies[reply_id].parent

    def is_first(self, reply_id: str, namespace: bytes) -> bool:
        if not self.is_live(reply_id) or self.replies[reply_id].fields.get(MODEL) != namespace:
            return False
        return not any(map(self.is_live, self.back_from(self.replies[reply_id].parent)))

    def set(self, reply_id: str, parent: str, fields: Fields) -> None:
        reply = self.replies.setdefault(reply_id, _Reply(parent, {}, 0))
        cost = cost_of(fields)
        self.cost += cost - reply.cost
        reply.fields, reply.cost = fields, cost
        if parent:
            self.children.setdefault(parent, {})[reply_id] = None

    def renew(self, children_first: list[str]) -> None:
        now = monotonic()
        for reply_id in children_first:
            self.replies[reply_id].used = now
            self.replies.move_to_end(reply_id)

    def drop(self, reply_id: str) -> None:
        """Remove a reply that none follows, and the deleted ones that only it needed."""
        while True:
            reply = self.replies.pop(reply_id)
            self.cost -= reply.cost
            if not reply.parent:
                return
            del self.children[reply.parent][reply_id]
            if self.children[reply.parent]:
                return
            del self.children[reply.parent]
            if self.is_live(reply_id := reply.parent):
                return

    def absorb(self, others: Sequence[_Account]) -> None:
        """Leaves them empty. The sort is stable, so no reply comes to be older than a later one."""
        replies: dict[str, _Reply] = {**self.replies}
        for other in others:
            replies |= other.replies
            self.cost += other.cost
            self.children |= other.children
            other.cost, other.replies, other.children = 0, OrderedDict(), {}
        in_order = sorted(replies, key=lambda reply_id: replies[reply_id].used)
        self.replies = OrderedDict((reply_id, replies[reply_id]) for reply_id in in_order)

    def oldest(self) -> str:
        return next(iter(self.replies))


class MemoryReplies:
    """A `ReplyStore` for one replica."""

    def __init__(
        self, room: Callable[[], Awaitable[int]], lifetime: int, outcomes: Counter[str]
    ) -> None:
        self._room = room
        self._lifetime = lifetime
        self._outcomes = outcomes
        self._accounts = defaultdict[str, _Account](_Account)
        self._heirs: dict[str, str] = {}

    async def put(self, owner: str, reply_id: str, parent: str, fields: Fields) -> bool:
        room = await self._room()
        account = await self._account(owner)
        if parent and parent not in account.replies:
            return False
        earlier = list(account.back_from(parent))
        cost = cost_of(fields) + sum(account.replies[each].cost for each in earlier)
        others = sum(1 for other in self._accounts.values() if other.cost and other is not account)
        if len(earlier) >= MAX_CHAIN or cost * max(others + 1, 2) > room:
            return False
        account.set(reply_id, parent, fields)
        account.renew([reply_id, *earlier])
        await self.trim()
        return reply_id in account.replies

    async def use(self, owner: str, reply_ids: Sequence[str]) -> list[str]:
        account = await self._account(owner)
        found: dict[str, None] = {}
        for reply_id in filter(account.is_live, reply_ids):
            found |= dict.fromkeys(reversed([*account.back_from(reply_id, found)]))
        account.renew([*reversed(found)])
        return [*found]

    async def read(
        self, owner: str, reply_ids: Sequence[str], names: Sequence[str], hold: Hold
    ) -> list[Fields]:
        replies = self._accounts[self._heirs.get(owner, owner)].replies
        found: list[Fields] = []
        for reply_id in reply_ids:
            await take_turn()
            fields = replies[reply_id].fields if reply_id in replies else {}
            found.append({name: fields[name] for name in names if name in fields})
            hold(sum(map(len, found[-1].values())))
        return found

    async def after(self, owner: str, reply_id: str, most: int) -> list[str]:
        children, found = self._accounts[self._heirs.get(owner, owner)].children, [reply_id]
        for parent in found:  # It grows meanwhile.
            found += islice(children.get(parent, ()), most + 1 - len(found))
        return found[1:]

    async def add_to(self, owner: str, reply_id: str, name: str, data: bytes, most: int) -> bool:
        account = await self._account(owner)
        if (reply := account.replies.get(reply_id)) is None:
            return False
        if len(value := reply.fields.get(name, b"") + data) > most:
            raise field_too_large(name, most)
        account.set(reply_id, reply.parent, {**reply.fields, name: value})
        await self.trim()
        return reply_id in account.replies

    async def firsts(self, namespace: str, prefix: str) -> AsyncIterator[list[tuple[str, str]]]:
        wanted = namespace.encode()
        for owner in [*self._accounts]:
            account = await self._account(owner)
            all_ids = [*dict.keys(account.replies)]  # An OrderedDict's own iterator is far slower.
            for start in range(0, len(all_ids), LISTED_AT_ONCE):
                ids = (i for i in all_ids[start : start + LISTED_AT_ONCE] if i.startswith(prefix))
                yield [(each, owner) for each in ids if account.is_first(each, wanted)]

    async def delete(self, owner: str, reply_id: str, private: Collection[str]) -> bool:
        account = await self._account(owner)
        if not account.is_live(reply_id):
            return False
        if reply_id in account.children:
            reply = account.replies[reply_id]
            needed = {name: data for name, data in reply.fields.items() if name not in private}
            account.set(reply_id, reply.parent, needed | {DELETED: b"1"})
        else:
            account.drop(reply_id)
        return True

    def hand_over(self, heirs: Mapping[str, str]) -> None:
        """As `Store.hand_over`."""
        self._heirs |= heirs
        joining = defaultdict[str, list[_Account]](list)
        for key in heirs.keys() & self._accounts.keys():
            joining[heirs[key]].append(self._accounts.pop(key))
        for heir, accounts in joining.items():
            if heir not in self._accounts:
                self._accounts[heir] = accounts.pop()
            if accounts:
                self._accounts[heir].absorb(accounts)

    def stand_alone(self, key: str) -> None:
        self._heirs.pop(key, None)

    async def trim(self) -> None:
        """Evict until the replies fit their room."""
        accounts, room = self._accounts.values(), max(await self._room(), 0)
        while sum(account.cost for account in accounts) > room:
            largest = max(accounts, key=lambda account: account.cost)
            largest.drop(largest.oldest())
            self._outcomes["evicted"] += 1
            await take_turn()

    async def _account(self, owner: str) -> _Account:
        """First drops what has expired, whoever owns it."""
        expired = monotonic() - self._lifetime
        for account in [*self._accounts.values()]:
            while account.replies and account.replies[account.oldest()].used <= expired:
                account.drop(account.oldest())
                await take_turn()
        return self._accounts[self._heirs.get(owner, owner)]
