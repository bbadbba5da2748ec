"""Reads conversations from their store, and commits turns so that it holds what clients got.

A turn is stored before its client hears that it finished. If the store gives no answer, or the
client leaves meanwhile, the turn may be stored with nobody to see it. It is then withdrawn by a
further record, which is sent until the store takes it.
"""

from __future__ import annotations

import asyncio
import logging
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from time import monotonic

from gateway.caller import Hold
from gateway.conversations.joining import Joining
from gateway.conversations.memory_store import MemoryStore
from gateway.conversations.open_turn import OpenTurn
from gateway.conversations.replies import Replies
from gateway.conversations.stores import Seen, Store, StoreDownError, StoreLimits
from gateway.conversations.turns import Tree, make_withdrawal
from gateway.errors import ApiError
from gateway.threads import run_sized

log = logging.getLogger(__name__)

_TURN_BYTES = 1024
"""The memory that a turn takes in a tree, beside its record."""
_RETRY_SECONDS = 0.25
_CLOSING_SECONDS = 3


class Conversations:
    """All conversations of one gateway: their store, and the turns that are under way."""

    def __init__(self, address: str, limits: StoreLimits) -> None:
        """`address` is `--store`."""
        self.is_on = address != "none"
        self.limits = limits
        reply_outcomes = Counter[str]()
        self.store = _make_store(address, limits, reply_outcomes)
        self.replies = Replies(self.store.replies, reply_outcomes)
        self.joining = Joining(self.store)
        self._answering: Counter[tuple[str, str | None]] = Counter()
        """The turns that requests in this process are going on from."""
        self._withdrawing: dict[str, set[str]] = defaultdict(set)
        """For each conversation, the requests whose withdrawal the store has yet to take."""
        self._tasks: set[asyncio.Task[None]] = set()

    def check_on(self) -> None:
        if not self.is_on:
            message = "This server keeps no conversations. Its operator can give it a --store."
            raise ApiError(404, "conversations_off", message)

    @asynccontextmanager
    async def reading(self, name: str, hold: Hold) -> AsyncIterator[tuple[Tree, Seen]]:
        withdrawn = tuple(self._withdrawing.get(name, ()))
        async with tree_of(await self.store.read(name, hold), hold, withdrawn) as tree:
            yield tree, Seen.of(tree.records)

    @asynccontextmanager
    async def reading_heads(self, name: str, hold: Hold) -> AsyncIterator[tuple[Tree, Seen]]:
        withdrawn = tuple(self._withdrawing.get(name, ()))
        heads, seen = await self.store.read_heads(name, hold)
        async with tree_of(heads, hold, withdrawn) as tree:
            yield tree, seen

    @contextmanager
    def answering(self, name: str, turn: OpenTurn, choices: int) -> Iterator[None]:
        """Marks a turn as branched if it is not the only one that goes on from its parent."""
        place = (name, turn.parent)
        if not turn.branched_because and (self._answering[place] or choices > 1):
            turn.branched_because = "several replies answer the same turn"
        self._answering[place] += 1
        try:
            yield
        finally:
            self._answering[place] -= 1
            if not self._answering[place]:
                del self._answering[place]

    async def keep_using(self, use: Callable[[], Awaitable[object]]) -> None:
        """Until this is cancelled, so that what `use` reads from the store does not expire."""
        while True:
            await asyncio.sleep(self.limits.lifetime / 4)
            with suppress(ApiError):
                await use()

    async def commit(
        self,
        name: str,
        turn: OpenTurn,
        seen: Seen,
        records: list[bytes],
        check_client: Callable[[], None],
    ) -> None:
        """If this raises, the turn does not count. `check_client` raises if the client has left."""
        check_client()
        self.limits.check_conversation(
            seen.count + len(records), seen.size + sum(map(len, records))
        )
        try:
            await self.store.append(name, records, seen, extends=turn.parent is not None)
        except (StoreDownError, asyncio.CancelledError):
            self.withdraw(name, turn.id)
            raise
        try:
            check_client()
        except ApiError:
            self.withdraw(name, turn.id)
            raise

    async def close(self) -> None:
        if self._tasks:
            log.warning("Waiting for the conversation store to take withdrawals of failed turns.")
            await asyncio.wait(self._tasks, timeout=_CLOSING_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.joining.close()
        await self.store.close()

    def withdraw(self, name: str, request: str) -> None:
        """Cancel a turn that is or may be stored. This replica hides it from now on."""
        self._withdrawing[name].add(request)
        task = asyncio.create_task(self._send_withdrawal(name, request))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _send_withdrawal(self, name: str, request: str) -> None:
        record, give_up = make_withdrawal(request), monotonic() + self.limits.lifetime
        is_taken = False
        try:
            while not is_taken and monotonic() < give_up:
                try:
                    await self.store.force(name, record)
                    is_taken = True
                except ApiError:
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            if not is_taken:
                log.error("Turn %s may be stored, although its client never got it.", request)
            self._withdrawing[name].remove(request)
            if not self._withdrawing[name]:
                del self._withdrawing[name]


@asynccontextmanager
async def tree_of(
    records: Sequence[bytes], hold: Hold, withdrawn: Collection[str] = ()
) -> AsyncIterator[Tree]:
    """The tree's memory is freed on leaving, even if an error's traceback still names it."""

    def while_wanted() -> Iterator[bytes]:
        for record in records:
            hold(0)
            yield record

    try:
        hold(len(records) * _TURN_BYTES)
        tree = await run_sized(len(records) * 16, lambda: Tree(while_wanted(), withdrawn))
    finally:
        records = ()
    try:
        yield tree
    finally:
        tree.clear()


def _make_store(address: str, limits: StoreLimits, reply_outcomes: Counter[str]) -> Store:
    if "://" not in address:
        return MemoryStore(limits, reply_outcomes)
    from gateway.conversations.redis_store import RedisStore  # Its library is slow to load.

    return RedisStore(address, limits, reply_outcomes)
